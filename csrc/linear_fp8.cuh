// A matrix product in FP8: how its scales come in, and an epilogue that quantises its result.
#pragma once

#include "async_copy.cuh"
#include "fp8.cuh"
#include "linear_epilogue.cuh"

namespace encfuse {

// A warp's scales for one tile. They are fetched before the main loop, since after it their latency would
// outlast the other team's products.
template <class Linear, class Tiles, class Epilogue, class T, int kBlock>
class Fp8Scales {
  using Sums = Linear::Sums;
  using Slab = Accumulator<Tiles::kColumns>;
  static constexpr int kWidth = Linear::kOutputColumns, kBlocksAhead = 4;
  struct Columns {
    float scales[Tiles::kColumns];
    T biases[Tiles::kColumns];
  };
  static_assert(sizeof(Columns) <= kStagingBytes && Tiles::kSlabs <= 2);

  Columns& columns;
  const float* own_scales;  // four lanes share four rows, and each looks after one
  float scale, ahead[kBlocksAhead];

  static ENCFUSE_DEVICE float of_row(float own, int slab, int half) {
    return __shfl_sync(kAllLanes, own, lane_index() & ~3 | 2 * slab + half);
  }

  template <class Element>
  static ENCFUSE_DEVICE void fetch(Element* destination, const void* row, int first, int end,
                                   const void* stand_in) {
#pragma unroll
    for (int lap = 0; lap < kWidth; lap += kWarpSize * kPacketSize<Element>) {
      const int column = lap + lane_index() * kPacketSize<Element>;
      const bool exists = row && first + column < end;
      const void* source = exists ? static_cast<const Element*>(row) + first + column : stand_in;
      if (column < kWidth) copy_async(destination + column, source, exists);
    }
  }

  ENCFUSE_DEVICE void look_ahead(const LinearParams& p, int first) {
#pragma unroll
    for (int i = 0; i < kBlocksAhead; ++i) ahead[i] = own_scales[min(first + i, p.scale_blocks - 1)];
  }

 public:
  ENCFUSE_DEVICE Fp8Scales(const LinearParams& p, const LinearTile& t, int warp_row, uint8_t* staging)
      : columns(*reinterpret_cast<Columns*>(staging)) {
#pragma unroll
    for (int i = 0; i < Linear::kWeightsInTile; ++i) {
      const float* scales = p.weight_scales[t.product + i];
      fetch(columns.scales + i * kWidth, scales, t.column, p.columns, scales);
      fetch(columns.biases + i * kWidth, p.biases[t.product + i], t.column, p.columns, scales);
    }
    const int slab = lane_index() % 4 / 2 % Tiles::kSlabs, half = lane_index() % 2;
    const int row = Epilogue::input_row(p, t.row + warp_row + slab * kWarpgroupRows + Slab::row(2 * half));
    own_scales = p.input_scales + int64_t{row} * (kBlock ? p.scale_blocks : 1);
    scale = own_scales[0];
    if constexpr (kBlock) look_ahead(p, 1);
  }

  // The main loop for a scale at each block. The sums are kept in units of the current one, and each of the
  // two slabs moves to the next while the other multiplies. Returns the last slot, which it has not released.
  ENCFUSE_DEVICE int multiply(const LinearParams& p, Linear::Shared& shared, Cursor& cursor, Sums& sums) {
    static_assert(Tiles::kSlabs == 2 && Tiles::kTeamWarpgroups == 1);
    constexpr int kStageBlocks = kPanelColumns<e4m3> / kBlock, kSteps = kPanelSteps / kStageBlocks;
    // A scale far below its row's largest is raised, which changes nothing and keeps the sums finite.
    float least_scale = 0x1p-126f;
    auto move_to = [&](float next) {
      if (fabsf(next) < least_scale) next = least_scale;
      least_scale = fmaxf(least_scale, 0x1p-40f * fabsf(next));
      const float ratio = __fdividef(scale, next);
      scale = next;
      return ratio;
    };
    move_to(scale);
    float ratio = 1.0f;
    int slot = -1;
    Panel stage;

    // A warpgroup can queue only one product, so the other slab's work goes between this one's.
    auto multiply_slab = [&](int slab, int part) {
      auto step = [&](int number) {
        wgmma::times_transposed<e4m3>(sums[slab],
                                      stage.down(slab * kWarpgroupRows).at_step(part * kSteps + number),
                                      stage.down(p.tile_rows).at_step(part * kSteps + number));
      };
      Slab& other = sums[1 - slab];
      sums[slab].pin();
      wgmma::begin();
      step(0);
      step(1);
      wgmma::commit();
      const float upper = of_row(ratio, 1 - slab, 0);
      wgmma::wait<1>();
      other.pin();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float factor = half ? of_row(ratio, 1 - slab, 1) : upper;
#pragma unroll
        for (int i = 2 * half; i < Slab::kSize; i += 4) other[i] *= factor, other[i + 1] *= factor;
        if constexpr (kSteps > 2) other.pin(), wgmma::begin(), step(2 + half), wgmma::commit();
      }
    };

    // ptxas would serialise all products if one were still running at a loop's end, so the loops are
    // unrolled.
    int first = 0;
    auto multiply_in_runs_of = [&]<int kCount>() {
#pragma unroll 1
      for (; first + kCount <= kStageBlocks * p.panels; first += kCount) {
        float upcoming[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i) upcoming[i] = ahead[i];
        look_ahead(p, first + 1 + kCount);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const int part = i % kStageBlocks, previous = slot;
          if (part == 0) {
            shared.handoffs[slot = cursor.slot].wait_until_full(cursor);
            stage = Panel::at(shared.stage(p, slot));
            cursor.advance();
          }
          multiply_slab(0, part);
          if (part == 0 && previous >= 0) shared.handoffs[previous].template release<Tiles::kClusterSize>();
          ratio = move_to(upcoming[i]);
          multiply_slab(1, part);
        }
        wgmma::wait();
        sums[1].pin();
      }
    };
    multiply_in_runs_of.template operator()<kBlocksAhead>();
    multiply_in_runs_of.template operator()<kStageBlocks>();
    return slot;
  }

  // Turns the products of the values into those of the operands, plus the bias.
  ENCFUSE_DEVICE void unscale(Sums& sums) const {
    float row_scales[Tiles::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Tiles::kSlabs; ++i) row_scales[i / 2][i % 2] = of_row(scale, i / 2, i % 2);
    wait_for_async_copies();
    __syncwarp();
#pragma unroll
    for (int first = 0; first < Slab::kSize; first += 4) {
      const auto scales = Vector<f32, 2>::load(columns.scales + Slab::column(first));
      const auto biases = Vector<T, 2>::load(columns.biases + Slab::column(first));
#pragma unroll
      for (int slab = 0; slab < Tiles::kSlabs; ++slab) {
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          sums[slab][i] = fmaf(sums[slab][i] * row_scales[slab][Slab::half(i)], scales[i % 2], biases[i % 2]);
        }
      }
    }
    __syncwarp();
  }
};

// The activated product, times a second one if gated, as E4M3. Each row of a tile gets a scale of its own, so
// no tile waits for another; the tile is as wide as a stage of the product that reads it.
template <Activation kActivation, Combine kCombine>
struct Quantised : Finished<e4m3, kActivation, kCombine, false> {
  using Plain = Finished<e4m3, kActivation, kCombine, false>;
  static_assert(!Plain::kResidual);

  template <class T, int kTileColumns, int kSlabs, int kRegisters>
  struct Warp : Plain::template Warp<T, kTileColumns, kSlabs, kRegisters> {
    using Base = Plain::template Warp<T, kTileColumns, kSlabs, kRegisters>;
    using Hidden = Accumulator<kPanelColumns<e4m3>>;
    static_assert(kTileColumns == kPanelColumns<e4m3> * Plain::kWeightsInTile);
    float* scales;

    ENCFUSE_DEVICE Warp(const LinearParams& p, const LinearTile& t, int warp_row)
        : Base(p, t, warp_row),
          scales(p.output_scales + int64_t{t.row + warp_row} * p.column_tiles.value +
                 t.column / kPanelColumns<e4m3>) {}

    ENCFUSE_DEVICE void finish(const typename Base::Sums& sums, uint8_t* staging) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Hidden hidden;
#pragma unroll
        for (int i = 0; i < Hidden::kSize; ++i) {
          hidden[i] = activate<kActivation, T>(sums[slab][i]);
          if constexpr (Plain::kIsGated) hidden[i] *= sums[slab][Hidden::kSize + i];
        }
        const int first_row = slab * kWarpgroupRows, stride = this->p.column_tiles.value;
        fit_to_e4m3(hidden, scales + first_row * stride, stride, this->rows - first_row);
        Packet<e4m3> vectors[Base::Strip::kVectors];
        Base::Strip::transpose(0, staging, vectors, [&](int i) { return hidden[i]; });
        this->for_each_vector(slab, [&](int i, int at) { vectors[i].store(this->output + at); });
      }
    }
  };
};

}  // namespace encfuse
