// Attention over short sequences as the epilogue of their Q, K and V, which then never reach device memory.
//
// A tile is one head of a few whole sequences, each padded with zeros to `kKeys` rows. A warp keeps its
// queries in registers, shares its keys and values with its team, and attends by mma.sync.
// That stalls behind another team's wgmma, so a sequence that fills a slab takes wgmma too.
#pragma once

#include "key_mask.cuh"
#include "linear.cuh"
#include "softmax.cuh"
#include "warp_mma.cuh"

namespace encfuse {

// `KeyMask` is an element type, or void.
template <class Output, int kKeys, int kTeamWarpgroups, class KeyMask>
struct Attended : PlainEpilogue {
  static constexpr int kWeightsInTile = 3, kSequenceRows = kKeys, kSlabs = 2;
  static constexpr int kHeadSize = 64, kHeadSteps = kHeadSize / kStepDepth, kKeySteps = kKeys / kStepDepth;
  static constexpr int kTeamWarps = 4 * kTeamWarpgroups, kSequences = kTeamWarps * kSlabs / kKeySteps;
  static constexpr bool kHasKeyMask = !std::is_void_v<KeyMask>;
  static constexpr bool kIsSlab = kKeys == kWarpgroupRows;
  static_assert(kKeys % kStepDepth == 0);

  // Keys and values take a plane for each slab, in which each warp has 16 rows. The first is its staging.
  static constexpr int kBlockWarps = 8, kPlaneBytes = kBlockWarps * kStagingBytes;
  template <class T>
  static constexpr int kWarpStagingBytes = kStagingBytes;

  static ENCFUSE_DEVICE uint8_t* keys_of(uint8_t* staging, int slab) {
    return staging + 2 * slab * kPlaneBytes;
  }

  static ENCFUSE_DEVICE int input_row(const LinearParams& p, int row) {
    return min(row, p.rows - 1) / kKeys * p.length + min(row % kKeys, p.length - 1);
  }

  template <class T, int kColumns, int, int>
  struct Warp : WarpTile<T, kHeadSize, kSlabs> {
    using Sums = Accumulator<kColumns>[kSlabs];
    using Square = warp_mma::Square<T>;
    using Head = Accumulator<kHeadSize>;
    using Flags = KeyFlags<std::conditional_t<kHasKeyMask, KeyMask, bool>, kKeys>;
    static_assert(sizeof(T) == 2 && kColumns == 3 * kHeadSize);

    const LinearParams& p;
    int column, tile_row, warp_row;

    ENCFUSE_DEVICE Warp(const LinearParams& p, const LinearTile& t, int warp_row)
        : WarpTile<T, kHeadSize, kSlabs>(p, t, warp_row),
          p(p),
          column(t.column),
          tile_row(t.row),
          warp_row(warp_row) {}

    ENCFUSE_DEVICE void load_bias(Sums& sums) const { this->template load_biases<3>(p, column, sums); }

    // Where a warp's rows of a slab lie. Those past the last sequence attend to it, and are not stored.
    struct Place {
      int sequence_in_tile, sequence, first_query;
    };

    ENCFUSE_DEVICE Place place(int slab) const {
      const int row = warp_row + slab * kWarpgroupRows, own = min(row / kKeys, kSequences - 1);
      const bool exists = tile_row + own * kKeys < p.rows;
      return {own, exists ? tile_row / kKeys + own : 0, exists ? row - own * kKeys : kKeys};
    }

    ENCFUSE_DEVICE const auto* key_mask(int slab) const {
      return static_cast<const KeyMask*>(p.key_mask) + place(slab).sequence * p.key_mask_strides[0];
    }

    ENCFUSE_DEVICE void start() const {
      if constexpr (kHasKeyMask) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          prefetch(key_mask(slab) + lane_index() * (p.length - 1) / (kWarpSize - 1) * p.key_mask_strides[1]);
      }
    }

    using Queries = Square[kHeadSteps];

    // One sequence's keys, 16 rows at each step. The values lie a plane further on.
    struct Sequence {
      uint8_t* team;
      unsigned first_step;

      ENCFUSE_DEVICE const uint8_t* keys(int step) const {
        const unsigned at = first_step + step;
        return keys_of(team + (at / (4 * kSlabs) * 4 + at % 4) * kStagingBytes, at / 4 % kSlabs);
      }
    };

    static ENCFUSE_DEVICE Accumulator<kKeys> score(const Queries& queries, const Sequence& sequence) {
      Accumulator<kKeys> scores{};
      if constexpr (kIsSlab) wgmma::begin();
#pragma unroll
      for (int depth = 0; depth < kHeadSteps; ++depth) {
        if constexpr (kIsSlab) {
          const Panel keys = Panel::at(sequence.keys(0)).at_step(depth);
          wgmma::times_transposed<T>(scores, queries[depth].parts[0].high, keys, depth > 0);
        } else {
#pragma unroll
          for (int key = 0; key < kKeys; key += kStepDepth) {
            const warp_mma::InPanel<T> keys{sequence.keys(key / kStepDepth)};
            warp_mma::multiply(scores, key, queries[depth], Square::load_right(keys, 0, depth * kStepDepth));
          }
        }
      }
      if constexpr (kIsSlab) wgmma::finish(scores);
      return scores;
    }

    static ENCFUSE_DEVICE Head weigh_values(const Accumulator<kKeys>& scores, const Sequence& sequence) {
      Head output{};
      Square weights[kKeys / kStepDepth];
#pragma unroll
      for (int step = 0; step < kKeys / kStepDepth; ++step) {
        weights[step] = Square::of([&](int i) { return scores[8 * step + i]; });
        if constexpr (kIsSlab) weights[step].parts[0].high.pin();
      }
      if constexpr (kIsSlab) output.pin(), wgmma::begin();
#pragma unroll
      for (int step = 0; step < kKeys / kStepDepth; ++step) {
        const uint8_t* values = sequence.keys(step) + kPlaneBytes;
        if constexpr (kIsSlab) {
          wgmma::times<T, kHeadSize>(output, weights[step].parts[0].high,
                                     *reinterpret_cast<const uint8_t (*)[1][kStagingBytes]>(values), 0);
        } else {
          warp_mma::times(output, weights[step], warp_mma::InPanel<T>{values}, 0);
        }
      }
      if constexpr (kIsSlab) wgmma::finish(output);
      return output;
    }

    ENCFUSE_DEVICE Head attend(const Queries& queries, const Flags& flags, const Sequence& sequence,
                               int first_query) const {
      Accumulator<kKeys> scores = score(queries, sequence);
      KeyBits<kKeys> visible;
#pragma unroll
      for (int word = 0; 32 * word < kKeys; ++word) visible[word] = kHasKeyMask ? flags.bits(word) : ~0u;
      hide_keys(scores, visible,
                [&](int row) { return p.causal ? min(p.length, first_query + row + 1) : p.length; });

      OnlineSoftmax<false> softmax{p.scale * kLog2E};
      float rescale[2];
      softmax.update(scores, rescale);
      const EmptyRows empty_rows = kHasKeyMask ? p.empty_rows : EmptyRows::nan;
      const RowTotal totals[] = {{softmax.total(0), empty_rows, p.length},
                                 {softmax.total(1), empty_rows, p.length}};
      if (kHasKeyMask && __any_sync(kAllLanes, totals[0].averages || totals[1].averages)) {
        scores.pin();
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i) {
          if (totals[scores.half(i)].averages) scores[i] = scores.column(i) < p.length;
        }
      }
      Head output = weigh_values(scores, sequence);
#pragma unroll
      for (int i = 0; i < Head::kSize; ++i) output[i] *= totals[Head::half(i)].factor;
      return output;
    }

    ENCFUSE_DEVICE HeadOutput<Output, kHeadSize> destination(const Place& at) const {
      const int64_t first_row = int64_t{at.sequence} * p.length + at.first_query;
      return {p.outputs[0],
              p.output_scales,
              first_row,
              p.length - at.first_query,
              int(unsigned(column) / kHeadSize),
              int(p.column_tiles.value)};
    }

    ENCFUSE_DEVICE void finish(const Sums& sums, uint8_t* staging) const {
      const int warp = warp_index();
      auto sync_team = [&] {
        cutlass::arch::NamedBarrier::sync(kTeamWarps * kWarpSize, kEpilogueBarrier + warp / kTeamWarps);
      };
      Queries queries[kSlabs];
      Flags flags[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int step = 0; step < kHeadSteps; ++step) {
          auto part = [&](int product) {
            return Square::of([&](int i) { return sums[slab][product * Head::kSize + 8 * step + i]; });
          };
          uint8_t* keys = keys_of(staging, slab) + swizzled(lane_index() % 16, 2 * step + lane_index() / 16);
          queries[slab][step] = part(0);
          part(1).parts[0].high.store_rows(keys);
          part(2).parts[0].high.store_rows(keys + kPlaneBytes);
        }
        if constexpr (kHasKeyMask) flags[slab].load(key_mask(slab), p.key_mask_strides[1], 0, p.length);
      }
      if constexpr (kIsSlab) fence_async_proxy();
      sync_team();
      Head outputs[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const Place at = place(slab);
        const Sequence sequence{staging - warp % kTeamWarps * kStagingBytes,
                                unsigned(at.sequence_in_tile * kKeySteps)};
        outputs[slab] = attend(queries[slab], flags[slab], sequence, at.first_query);
      }
      sync_team();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        destination(place(slab)).store(outputs[slab], keys_of(staging, slab));
    }
  };
};

}  // namespace encfuse
