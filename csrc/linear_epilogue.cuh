// What a matrix product's sums start from and where they go. Nothing here knows the main loop.
#pragma once

#include "activation.cuh"
#include "bounds.cuh"
#include "cast.cuh"
#include "halve.cuh"
#include "head_output.cuh"
#include "pipeline.cuh"

namespace encfuse {

constexpr int kMaxProducts = 3;

struct LinearParams {
  TensorMap inputs[kMaxProducts];
  TensorMap weights[kMaxProducts];
  const void* biases[kMaxProducts];  // each may be null
  void* outputs[kMaxProducts];
  const void* residual;
  const void* gain;  // for each column
  Prefetch later_weights[4];
  Casts<8> later_casts;  // from fp32, for a block that has warps to spare
  int rows, columns, panels;
  Divisor column_tiles, products, splits;
  int tile_rows, tiles, panels_per_split, stages, prefetch_steps;
  int weights_are_ready;  // no kernel still in flight writes them or the biases
  BoundsAddresses bounds[kMaxProducts];
  const void* head_weights[kMaxProducts];  // this and the next three are for NormedHeads
  const void* cos;
  const void* sin;
  float head_epsilon;
  int depth, is_plain;  // these and the matrices are for fp32
  Matrix plain_inputs[kMaxProducts], plain_weights[kMaxProducts];
  const float* input_scales;  // this and the next three are for FP8
  const float* weight_scales[kMaxProducts];
  float* output_scales;
  int scale_blocks;
  const int* live_rows;  // for a kernel that is counted
  const void* key_mask;  // this and the rest are for Attended
  int64_t key_mask_strides[2];
  int length, causal;
  EmptyRows empty_rows;
  float scale;
};

struct LinearTile {
  int row, column, product, split, first_panel, panels;
};

// What an epilogue asks of the loads, unless it says otherwise.
struct PlainEpilogue {
  static constexpr int kWeightsInTile = 1;  // side by side
  static constexpr int kSequenceRows = 0;   // to which each sequence of the input is padded

  static ENCFUSE_DEVICE int input_row(const LinearParams& p, int row) { return min(row, p.rows - 1); }
};

constexpr int kEpilogueBarrier = 2;  // the first team's

// The part of a tile that one warp holds: 16 rows of each slab.
template <class T, int kColumns, int kSlabs>
struct WarpTile {
  using Sums = Accumulator<kColumns>[kSlabs];
  const T* bias;
  int rows, columns;  // that lie inside the tile and the output
  int stride;
  int64_t origin;

  ENCFUSE_DEVICE WarpTile(const LinearParams& p, const LinearTile& t, int warp_row)
      : bias(t.split == 0 ? static_cast<const T*>(p.biases[t.product]) : nullptr),
        rows(min(p.tile_rows, p.rows - t.row) - warp_row),
        columns(min(kColumns, p.columns - t.column)),
        stride(p.columns),
        origin((int64_t{t.split} * p.rows + t.row + warp_row) * p.columns + t.column) {
    if (bias) bias += t.column;
  }

  ENCFUSE_DEVICE bool holds(int row, int column) const { return row < rows && column < columns; }

  // Starting from the bias keeps its load and its addition out of the epilogue.
  template <int kFirstColumn, class Slabs>
  ENCFUSE_DEVICE void start_from(const T* values, Slabs& sums) const {
    const auto row = BiasRow<T, kColumns>::load(values, columns);
#pragma unroll
    for (auto& slab : sums) row.template fill<kFirstColumn>(slab);
  }

  template <class Slabs>
  ENCFUSE_DEVICE void load_bias(Slabs& sums) const {
    start_from<0>(bias, sums);
  }

  // For several weights in one tile.
  template <int kWeights, class Slabs>
  ENCFUSE_DEVICE void load_biases(const LinearParams& p, int column, Slabs& sums) const {
    if constexpr (kWeights == 1) {
      load_bias(sums);
    } else {
      load_biases<kWeights - 1>(p, column, sums);
      const T* last = static_cast<const T*>(p.biases[kWeights - 1]);
      start_from<(kWeights - 1) * kColumns>(last ? last + column : nullptr, sums);
    }
  }
};

// What an activated product is combined with.
enum class Combine {
  nothing,
  add,       // `residual`, after rounding, as PyTorch does it
  gain_add,  // the same, times `gain` first
  multiply,  // by `residual`
  gate,      // multiplied by the product of a second weight, which takes the right half of the tile
};

// With `kClipped`, the three bounds apply to the product, the second product, and the result.
// `Output` is also the type of the residual, which under autocast is wider than the operands.
template <class Output, Activation kActivation, Combine kCombine, bool kClipped>
struct Finished : PlainEpilogue {
  static constexpr bool kIsGated = kCombine == Combine::gate;
  static constexpr int kWeightsInTile = kIsGated ? 2 : 1;
  static constexpr bool kHasGain = kCombine == Combine::gain_add,
                        kResidual = kCombine != Combine::nothing && !kIsGated;
  template <class T>
  static constexpr int kWarpStagingBytes = kStagingBytes;

  template <class T, int kTileColumns, int kSlabs, int kRegisters,
            int kColumns = kTileColumns / kWeightsInTile>
  struct Warp : WarpTile<T, kColumns, kSlabs> {
    using Base = WarpTile<T, kColumns, kSlabs>;
    using Strip = Strips<Output, kColumns>;
    using Sums = Accumulator<kTileColumns>[kSlabs];
    static constexpr int kStrips = kSlabs * Strip::kCount;
    // As much of the residual as registers allow is loaded before the main loop; the rest waits in L2.
    static constexpr int kSpareRegisters = kRegisters - kSlabs * kColumns / 2 - 40;
    static constexpr int kStripRegisters = 4 * (Strip::kVectors + kHasGain);
    static constexpr int kAhead =
        kSpareRegisters < 2 * kStripRegisters ? 1 : least(kStrips, kSpareRegisters / kStripRegisters);

    const LinearParams& p;
    int column;
    Output* output;
    const Output* residual;
    Packet<Output> ahead[kAhead][Strip::kVectors], gains[kAhead];
    Bounds<T> clip_first, clip_second, clip_result;

    ENCFUSE_DEVICE Warp(const LinearParams& p, const LinearTile& t, int warp_row)
        : Base(p, t, warp_row),
          p(p),
          column(t.column),
          output(static_cast<Output*>(p.outputs[t.product]) + this->origin),
          residual(static_cast<const Output*>(p.residual) + this->origin) {}

    // Calls `access(vector, offset)` for each vector of a strip that lies inside the output.
    template <class Access>
    ENCFUSE_DEVICE void for_each_vector(int strip, Access access) const {
#pragma unroll
      for (int vector = 0; vector < Strip::kVectors; ++vector) {
        const int row = strip / Strip::kCount * kWarpgroupRows + Strip::row(vector);
        const int column = Strip::column(strip % Strip::kCount);
        if (this->holds(row, column)) access(vector, row * this->stride + column);
      }
    }

    ENCFUSE_DEVICE void load_bias(Sums& sums) const {
      this->template load_biases<kWeightsInTile>(p, column, sums);
    }

    ENCFUSE_DEVICE void load_residual(int strip) {
#pragma unroll
      for (auto& vector : ahead[strip % kAhead]) vector = {};
      if constexpr (kHasGain) {
        const int first = min(column + Strip::column(strip % Strip::kCount), p.columns - kPacketSize<Output>);
        gains[strip % kAhead] = Packet<Output>::load(static_cast<const Output*>(p.gain) + first);
      }
      for_each_vector(strip,
                      [&](int i, int at) { ahead[strip % kAhead][i] = Packet<Output>::load(residual + at); });
    }

    ENCFUSE_DEVICE void start() {
      if constexpr (kClipped) clip_first = p.bounds[0], clip_second = p.bounds[1], clip_result = p.bounds[2];
      if constexpr (kResidual) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          if (strip < kAhead) {
            load_residual(strip);
          } else {
            for_each_vector(strip, [&](int, int at) { prefetch(residual + at); });
          }
        }
      }
    }

    ENCFUSE_DEVICE void finish(const Sums& sums, uint8_t* staging) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const auto& slab = sums[strip / Strip::kCount];
        Packet<Output> vectors[Strip::kVectors];
        Strip::transpose(strip % Strip::kCount, staging, vectors, [&](int i) {
          const float activated = activate<kActivation, T>(kClipped ? clip_first.at(slab, i) : slab[i]);
          if constexpr (kIsGated) {
            return activated * (kClipped ? clip_second.at(slab, i + kColumns / 2) : slab[i + kColumns / 2]);
          } else {
            return activated;
          }
        });
#pragma unroll
        for (int i = 0; i < Strip::kVectors; ++i) {
          if constexpr (kCombine == Combine::add) vectors[i] = vectors[i] + ahead[strip % kAhead][i];
          if constexpr (kHasGain)
            vectors[i] = vectors[i].times_plus(gains[strip % kAhead], ahead[strip % kAhead][i]);
          if constexpr (kCombine == Combine::multiply) vectors[i] = vectors[i] * ahead[strip % kAhead][i];
          if constexpr (kClipped) vectors[i] = clip_result(vectors[i]);
        }
        if (kResidual && strip + kAhead < kStrips) load_residual(strip + kAhead);
        for_each_vector(strip, [&](int i, int at) { vectors[i].store(output + at); });
      }
    }
  };
};

// output[split] = sums in fp32, for the row kernel to add up. Four lanes fill a sector, so nothing is staged.
struct Partial : PlainEpilogue {
  template <class T>
  static constexpr int kWarpStagingBytes = 0;

  template <class T, int kColumns, int kSlabs, int kRegisters>
  struct Warp : WarpTile<T, kColumns, kSlabs> {
    using Base = WarpTile<T, kColumns, kSlabs>;
    float* output;

    ENCFUSE_DEVICE Warp(const LinearParams& p, const LinearTile& t, int warp_row)
        : Base(p, t, warp_row), output(static_cast<float*>(p.outputs[0]) + this->origin) {}

    ENCFUSE_DEVICE void start() const {}

    ENCFUSE_DEVICE void finish(const typename Base::Sums& sums, uint8_t*) const {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
        for (int i = 0; i < kColumns / 2; i += 2) {
          const int row = slab * kWarpgroupRows + sums[slab].row(i), column = sums[slab].column(i);
          if (this->holds(row, column)) {
            *reinterpret_cast<float2*>(output + row * this->stride + column) = {sums[slab][i],
                                                                                sums[slab][i + 1]};
          }
        }
      }
    }
  };
};

}  // namespace encfuse
