// softmax(scale * q @ k.T + masks) @ v, reading q, k and v through their own strides.
//
// A persistent block works through items: a head, and a group of 64-row query tiles that share one pass over
// its keys. Tiles are dealt to the warpgroups in turn, across items, so a head of one tile or of five keeps
// all of them busy. A group may outnumber the warpgroups only if all of its keys fit in the stages.
//
// With few tiles the time is that of one, so a block takes a single tile and its warpgroups split the keys.
#pragma once

#include "bounds.cuh"
#include "dependent_launch.cuh"
#include "head_output.cuh"
#include "key_mask.cuh"
#include "pipeline.cuh"
#include "softmax.cuh"
#include "warp_mma.cuh"

namespace encfuse {

struct AttentionParams {
  TensorMap query, key, value;  // [batch, head, position, channel]
  void* output;                 // [batch, position, head, channel]
  const void* key_mask;
  const void* bias;
  const void* values;  // as `value`, for empty rows
  BoundsAddresses bounds;
  int64_t key_mask_strides[2], bias_strides[4], value_strides[3];
  Divisor groups, heads;
  int queries, keys, items, group_tiles, stages, causal;
  EmptyRows empty_rows;
  float scale;
  const int* offsets;  // of packed sequences: the first row of each, and the end of the last
  float* scales;       // of an output in E4M3: [batch, position, head]
};

// `KeyMask` and `Bias` are element types, or void.
//
// With `kPacked`, sequences are of any length up to `keys`, and follow each other without gaps. The tensor
// maps then have a "batch" for each row, which holds the `keys` rows before it. A sequence is the end of the
// batch at its own end, so what follows it arrives as zeros, and a neighbour's NaN cannot reach it.
template <class Operand, class Output, int kHeadSize, int kKeys, int kWarpgroups, bool kSplitsKeys,
          class KeyMask, class Bias, bool kPacked>
struct Attention {
  using Params = AttentionParams;
  using T = Stored<Operand>;
  using Block = Roles<kWarpgroups, 1>;
  static constexpr int kThreads = Block::kThreads, kBlocksPerSm = 1;
  static constexpr bool kHasKeyMask = !std::is_void_v<KeyMask>, kHasBias = !std::is_void_v<Bias>;

  // wgmma cannot transpose 32-bit values, so with those each warp multiplies on its own.
  static constexpr bool kWarpsWorkAlone = sizeof(T) == 4;

  // Channels past the head size are zeros that the copy engine makes up.
  static constexpr int kChannels = round_up(kHeadSize, kStepDepth);
  static constexpr int kPanels = ceil_div(kChannels, kPanelColumns<T>);
  static constexpr int kQuerySlots = 2;
  static constexpr int kMaskWords = ceil_div(kKeys, 32);
  static_assert(kKeys % kStepDepth == 0 && kChannels <= 128);
  static_assert(!kPacked || !kSplitsKeys, "an item may have no tile");

  using QueryTile = uint8_t[kPanels][kWarpgroupRows * kPanelRowBytes];
  struct Stage {
    uint8_t keys[kPanels][kKeys * kPanelRowBytes];
    uint8_t values[kPanels][kKeys * kPanelRowBytes];
  };
  struct StageControl {
    Handoff handoff;
    KeyBits<kKeys> visible;

    // By the lane that releases the stage, so that the barrier alone orders this read before the next write.
    ENCFUSE_DEVICE uint32_t read_visible(int word) const {
      return __shfl_sync(kAllLanes, lane_index() == 0 ? visible[word] : 0, 0);
    }
  };
  using Partial = float4[kChannels / 8 + 1][4 * kWarpSize];  // a warpgroup's output, maxima and sums
  struct Shared {
    Handoff query_handoffs[kQuerySlots][kWarpgroups];
    StageControl controls[kMaxStages];
    alignas(1024) QueryTile
        queries[kQuerySlots][kSplitsKeys ? 1 : kWarpgroups];  // each doubles as the staging of its output

    ENCFUSE_DEVICE Stage& stage(int slot) { return reinterpret_cast<Stage*>(this + 1)[slot]; }
    ENCFUSE_DEVICE Partial* partials(const Params& p) { return reinterpret_cast<Partial*>(&stage(p.stages)); }
  };

  struct Item {
    int batch, head, first_row, tiles, blocks;
    int start, length;  // of a packed sequence

    ENCFUSE_DEVICE const int& queries(const Params& p) const { return kPacked ? length : p.queries; }
    ENCFUSE_DEVICE const int& keys(const Params& p) const { return kPacked ? length : p.keys; }

    ENCFUSE_DEVICE void load(const Params& p, const TensorMap& map, void* destination, Handoff& handoff,
                             int channel, int position) const {
      map.load_hinted(p.groups.value == 1, destination, handoff.arrival(), channel,
                      kPacked ? position + p.keys - length : position, head,
                      kPacked ? start + length : batch);
    }

    // Last items first: those are what the projection has left in L2.
    ENCFUSE_DEVICE Item(const Params& p, int index) {
      const int group_rows = p.group_tiles * kWarpgroupRows;
      batch = p.items - 1 - index;
      first_row = p.groups.peel(batch) * group_rows;
      head = p.heads.peel(batch);
      if constexpr (kPacked) {  // whatever the offsets are, the sequence stays inside the tensors
        start = min(max(p.offsets[batch], 0), batch * p.keys);
        length = min(max(p.offsets[batch + 1], start) - start, p.keys);
      }
      const int rows = min(queries(p) - first_row, group_rows);
      tiles = ceil_div(rows, kWarpgroupRows);
      blocks = ceil_div(p.causal ? min(keys(p), first_row + rows) : keys(p), kKeys);
      if (kPacked && rows <= 0) tiles = blocks = 0;
    }
  };

  // The first item is worked out before the dependency wait, unless that reads the offsets.
  template <class Visit>
  static ENCFUSE_DEVICE void for_each_item(const Params& p, Visit visit) {
    if constexpr (kPacked) wait_for_predecessor();
    Item item(p, blockIdx.x);
    asm volatile("" ::"r"(item.batch), "r"(item.head), "r"(item.tiles), "r"(item.blocks));
    wait_for_predecessor();
    for (int next = blockIdx.x + gridDim.x;; next += gridDim.x) {
      visit(item);
      if (next >= p.items) break;
      item = Item(p, next);
    }
  }

  // A warp stays on one quarter of the multiprocessor, and in a short or causal tile some rows are more work
  // than others. So warps that work alone take different rows, by warpgroup and by item. The loads turn the
  // rows, so that each warp keeps to its own shared memory.
  static constexpr bool kTurnsRows = kWarpsWorkAlone && !kSplitsKeys;
  static constexpr int kQueryBoxRows = kWarpsWorkAlone ? kWarpRows : kWarpgroupRows;

  static ENCFUSE_DEVICE int turned(int row, int turns) { return (row + turns * kWarpRows) % kWarpgroupRows; }

  static ENCFUSE_DEVICE void load(const Params& p, Shared& shared) {
    const bool leader = cute::elect_one_sync();

    Cursor cursor{p.stages}, query_cursor{kQuerySlots * kWarpgroups};
    int items_done = 0;

    for_each_item(p, [&](const Item& item) {
      auto load_queries = [&](int first, int end) {
#pragma unroll 1
        for (int tile = first; tile < end; ++tile, query_cursor.advance()) {
          const int warpgroup = query_cursor.slot % kWarpgroups, slot = query_cursor.slot / kWarpgroups;
          Handoff& handoff = shared.query_handoffs[slot][warpgroup];
          handoff.wait_until_empty(query_cursor);
          if (!leader) continue;
          handoff.expect(sizeof(QueryTile));
          for (int row = 0; row < kWarpgroupRows; row += kQueryBoxRows) {
            const int position = item.first_row + tile * kWarpgroupRows +
                                 turned(row, kTurnsRows * (warpgroup + items_done % 4));
            for (int panel = 0; panel < kPanels; ++panel) {
              uint8_t* destination = shared.queries[slot][warpgroup][panel] + row * kPanelRowBytes;
              item.load(p, p.query, destination, handoff, panel * kPanelColumns<T>, position);
            }
          }
        }
      };

      // A warpgroup's later tiles come after the keys, which its first tile needs in order to free a slot.
      load_queries(0, min(item.tiles, kWarpgroups));
#pragma unroll 1
      for (int key = 0; key < item.blocks * kKeys; key += kKeys, cursor.advance()) {
        Stage& stage = shared.stage(cursor.slot);
        StageControl& control = shared.controls[cursor.slot];
        control.handoff.wait_until_empty(cursor);
        if (leader) {
          control.handoff.expect(sizeof(Stage));
          for (int panel = 0; panel < kPanels; ++panel) {
            const int channel = panel * kPanelColumns<T>;
            item.load(p, p.key, stage.keys[panel], control.handoff, channel, key);
            item.load(p, p.value, stage.values[panel], control.handoff, channel, key);
          }
        }
        if constexpr (kHasKeyMask) {
          const KeyMask* mask = static_cast<const KeyMask*>(p.key_mask) + item.batch * p.key_mask_strides[0];
          KeyFlags<KeyMask, kKeys> flags;
          flags.load(mask, p.key_mask_strides[1], key, p.keys);
#pragma unroll
          for (int word = 0; word < kMaskWords; ++word) {
            const uint32_t bits = flags.bits(word);
            if (leader) control.visible[word] = bits;
          }
          if (leader) control.handoff.publish();
        }
      }
      load_queries(kWarpgroups, item.tiles);
      ++items_done;
    });
  }

  // One warp's share of a query tile.
  struct Tile {
    const Params& p;
    const Item& item;
    int tile_row, warp_row, own_row;  // the last is where the warp's queries lie in their slot
    OnlineSoftmax<kHasBias> softmax{kHasBias ? kLog2E : p.scale * kLog2E};
    Accumulator<kChannels> output{};

    ENCFUSE_DEVICE void add_bias(Accumulator<kKeys>& scores, int key) const {
      const int64_t* strides = p.bias_strides;
      const Bias* bias = static_cast<const Bias*>(p.bias) + item.batch * strides[0] + item.head * strides[1];
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int row = min(warp_row + scores.row(i), p.queries - 1);
        const int column = min(key + scores.column(i), p.keys - 1);
        scores[i] = fmaf(scores[i], p.scale, float(bias[row * strides[2] + column * strides[3]]));
      }
    }

    using Square = warp_mma::Square<Operand>;

    template <int kPanelBytes>
    struct Elements {
      static constexpr bool kIsRounded = true;
      const uint8_t (&panels)[kPanels][kPanelBytes];

      ENCFUSE_DEVICE const T* operator()(unsigned row, unsigned column) const {
        const uint8_t* packet =
            panels[column / kPanelColumns<T>] + swizzled(row, column / kPacketSize<T> % 8);
        return reinterpret_cast<const T*>(packet) + column % kPacketSize<T>;
      }
    };
    using Queries = Elements<kWarpgroupRows * kPanelRowBytes>;
    using Keys = Elements<kKeys * kPanelRowBytes>;

    ENCFUSE_DEVICE Accumulator<kKeys> score(const QueryTile& queries, const Stage& stage) const {
      Accumulator<kKeys> scores;
      if constexpr (kWarpsWorkAlone) {
        scores = {};
#pragma unroll(kSplitsKeys ? kChannels / kStepDepth : 1)
        for (int channel = 0; channel < kChannels; channel += kStepDepth) {
          const Square own = Square::load(Queries{queries}, own_row, channel);
          warp_mma::times_transposed(scores, own, Keys{stage.keys}, channel);
        }
      } else {
        wgmma::begin();
#pragma unroll
        for (int step = 0; step < kChannels / kStepDepth; ++step) {
          auto of = [&](auto& panels) {
            return Panel::at(panels[step / kPanelSteps]).at_step(step % kPanelSteps);
          };
          wgmma::times_transposed<T>(scores, of(queries), of(stage.keys), step > 0);
        }
        wgmma::finish(scores);
      }
      return scores;
    }

    ENCFUSE_DEVICE void add_values(const Accumulator<kKeys>& scores, const float (&rescale)[2],
                                   const Stage& stage) {
      constexpr int kSteps = kKeys / kStepDepth;
      auto weights_of = [&](int step) { return Square::of([&](int i) { return scores[8 * step + i]; }); };
      auto rescale_output = [&] {
#pragma unroll
        for (int i = 0; i < kHeadSize / 2; ++i) output[i] *= rescale[output.half(i)];
      };
      if constexpr (kWarpsWorkAlone) {
        rescale_output();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          warp_mma::times(output, weights_of(step), Keys{stage.values}, step * kStepDepth);
      } else {
        Fragment weights[kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) weights[step] = weights_of(step).parts[0].high;
        rescale_output();
        output.pin();
        wgmma::begin();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          wgmma::times<T, kHeadSize>(output, weights[step], stage.values, step * kStepDepth);
        wgmma::finish(output);
      }
    }

    ENCFUSE_DEVICE void attend(const QueryTile& queries, const Stage& stage, const StageControl& control,
                               int key) {
      KeyBits<kKeys> visible;
      bool any = false, all = key + kKeys <= (p.causal ? min(item.keys(p), warp_row + 1) : item.keys(p));
#pragma unroll
      for (int word = 0; word < kMaskWords; ++word) {
        const uint32_t whole = low_bits(kKeys - 32 * word);
        visible[word] = kHasKeyMask ? control.read_visible(word) : whole;
        any |= visible[word] != 0, all &= visible[word] == whole;
      }
      const int end_row = kWarpsWorkAlone ? warp_row + kWarpRows : tile_row + kWarpgroupRows;
      if (!any || (p.causal && key >= end_row) || (kWarpsWorkAlone && warp_row >= p.queries)) return;

      Accumulator<kKeys> scores = score(queries, stage);
      if constexpr (kHasBias) add_bias(scores, key);
      if (!all) {
        hide_keys(scores, visible, [&](int row) {
          return (p.causal ? min(item.keys(p), warp_row + row + 1) : item.keys(p)) - key;
        });
      }
      float rescale[2];
      softmax.update(scores, rescale);
      add_values(scores, rescale, stage);
    }

    // Adds the other warpgroups' shares of the keys to the first's.
    ENCFUSE_DEVICE void merge(Partial* partials, int warp) {
      constexpr int kQuads = kChannels / 8;
      const int thread = (warp_row - tile_row) / kWarpRows * kWarpSize + lane_index();
      auto& [_, maxima, sums] = softmax;
      if (warp >= 4) {
        Partial& mine = partials[warp / 4 - 1];
#pragma unroll
        for (int i = 0; i < kQuads; ++i)
          mine[i][thread] = {output[4 * i], output[4 * i + 1], output[4 * i + 2], output[4 * i + 3]};
        mine[kQuads][thread] = {maxima[0], maxima[1], sums[0], sums[1]};
      }
      cutlass::arch::NamedBarrier::sync(Block::kComputeWarps * kWarpSize, 0);
      if (warp >= 4) return;
#pragma unroll
      for (int other = 0; other < kWarpgroups - 1; ++other) {
        const float4 state = partials[other][kQuads][thread];
        const float ours[] = {softmax.raise(0, fmaxf(maxima[0], state.x)),
                              softmax.raise(1, fmaxf(maxima[1], state.y))};
        const float theirs[] = {softmax.factor_from(0, state.x), softmax.factor_from(1, state.y)};
        auto blend = [&](float& value, float addend, int half) {
          value = value * ours[half] + addend * theirs[half];
        };
        blend(sums[0], state.z, 0), blend(sums[1], state.w, 1);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
          const float4 part = partials[other][i][thread];
          blend(output[4 * i], part.x, 0), blend(output[4 * i + 1], part.y, 0);
          blend(output[4 * i + 2], part.z, 1), blend(output[4 * i + 3], part.w, 1);
        }
      }
    }

    // Rare, so plain: left padding under a finite additive mask spreads a row evenly over every key.
    ENCFUSE_DEVICE void average_values(const RowTotal (&totals)[2]) {
      const int64_t* strides = p.value_strides;
      const T* values = static_cast<const T*>(p.values) +
                        (kPacked ? item.start * strides[2] : item.batch * strides[0]) +
                        item.head * strides[1];
#pragma unroll 1
      for (int key = 0; key < item.keys(p); ++key, values += strides[2]) {
#pragma unroll
        for (int i = 0; i < kHeadSize / 2; ++i) {
          if (totals[output.half(i)].averages) output[i] += float(values[output.column(i)]);
        }
      }
    }

    ENCFUSE_DEVICE void store(uint8_t* staging) {
      const Bounds<T> clip(p.bounds);
      const RowTotal totals[] = {{softmax.total(0), p.empty_rows, item.keys(p)},
                                 {softmax.total(1), p.empty_rows, item.keys(p)}};
      const int rows = item.queries(p) - warp_row;
      if ((kHasKeyMask || kHasBias) && rows > 0 && (totals[0].averages || totals[1].averages))
        average_values(totals);
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) output[i] *= totals[output.half(i)].factor;

      const int64_t first_row = (kPacked ? item.start : int64_t{item.batch} * p.queries) + warp_row;
      const HeadOutput<Output, kHeadSize> head{p.output, p.scales,  first_row,
                                               rows,     item.head, int(p.heads.value)};
      if constexpr (std::is_same_v<Output, T>) {
        head.store(output, staging, clip);
      } else {
        if (p.bounds.lower || p.bounds.upper) {
#pragma unroll
          for (int i = 0; i < kChannels / 2; i += 2) {
            const auto pair = clip.pair_at(output, i);
            output[i] = pair[0], output[i + 1] = pair[1];
          }
        }
        head.store(output, staging);
      }
    }
  };

  static ENCFUSE_DEVICE void compute(const Params& p, Shared& shared, int warp) {
    const int warpgroup = warp / 4;
    const int own_row = warp % 4 * kWarpRows;
    int warp_row = turned(own_row, kWarpsWorkAlone * warpgroup);
    Cursor cursor{p.stages}, query_cursor{kQuerySlots};
    int next_tile = warpgroup;  // counted from the first tile of the current item
    let_successor_start();

    for_each_item(p, [&](const Item& item) {
      // Every warpgroup visits every stage, even of an item it has no tile of, so none can lose a lap.
      auto for_each_block = [&](bool last_visit, auto visit) {
        Cursor at = cursor;
#pragma unroll 1
        for (int block = 0; block < item.blocks; ++block, at.advance()) {
          StageControl& control = shared.controls[at.slot];
          control.handoff.wait_until_full(at);
          visit(shared.stage(at.slot), control, block * kKeys);
          __syncwarp();
          if (last_visit) control.handoff.release();
        }
        if (last_visit) cursor = at;
      };

      if constexpr (kSplitsKeys) {
        Tile tile{p, item, item.first_row, item.first_row + warp_row, warp_row};
        shared.query_handoffs[0][0].wait_until_full(query_cursor);
        for_each_block(true, [&](auto& stage, auto& control, int key) {
          if (key / kKeys % kWarpgroups == warpgroup) tile.attend(shared.queries[0][0], stage, control, key);
        });
        if constexpr (kWarpgroups > 1) tile.merge(shared.partials(p), warp);
        if (warpgroup == 0) tile.store(shared.queries[1][0][0] + warp_row * kPanelRowBytes);
        return;
      }
      if (next_tile >= item.tiles) for_each_block(true, [](auto&&...) {});
      for (; next_tile < item.tiles; next_tile += kWarpgroups, query_cursor.advance()) {
        const int tile_row = item.first_row + next_tile * kWarpgroupRows;
        Tile tile{p, item, tile_row, tile_row + warp_row, own_row};
        QueryTile& queries = shared.queries[query_cursor.slot][warpgroup];
        Handoff& handoff = shared.query_handoffs[query_cursor.slot][warpgroup];
        handoff.wait_until_full(query_cursor);
        for_each_block(next_tile + kWarpgroups >= item.tiles,
                       [&](auto&&... block) { tile.attend(queries, block...); });
        tile.store(queries[0] + own_row * kPanelRowBytes);
        fence_async_proxy();
        __syncwarp();
        handoff.release();
      }
      next_tile -= item.tiles;
      warp_row = turned(warp_row, kTurnsRows);
    });
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == Block::kComputeWarps * kWarpSize) {
      p.query.prefetch_descriptor(), p.key.prefetch_descriptor(), p.value.prefetch_descriptor();
    }
    set_up_barriers([&] {
#pragma unroll
      for (auto& slot : shared.query_handoffs) {
#pragma unroll
        for (Handoff& handoff : slot) handoff.init(1, 4);
      }
#pragma unroll
      for (StageControl& control : shared.controls)
        control.handoff.init(kHasKeyMask ? 2 : 1, Block::kComputeWarps);
    });
    Block::run([&] { load(p, shared); }, [&](int warp) { compute(p, shared, warp); });
  }
};

}  // namespace encfuse
