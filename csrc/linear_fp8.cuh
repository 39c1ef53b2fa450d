// A matrix product in FP8: how its scales come in, and an epilogue that quantises its result.
#pragma once

#include <utility>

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
  float scale, least_scale = 0x1p-126f;
  struct Ahead {
    float scales[kBlocksAhead];
  } ahead;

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

  ENCFUSE_DEVICE Ahead look_ahead(const LinearParams& p, int first) const {
    Ahead next;
#pragma unroll
    for (int i = 0; i < kBlocksAhead; ++i) next.scales[i] = own_scales[min(first + i, p.scale_blocks - 1)];
    return next;
  }

  // The sums are kept in units of the current block's scale. Returns the factor that takes them to the next.
  // A scale far below its row's largest is raised, which changes nothing and keeps the sums finite.
  ENCFUSE_DEVICE float move_to(float next) {
    if (fabsf(next) < least_scale) next = least_scale;
    least_scale = fmaxf(least_scale, 0x1p-40f * fabsf(next));
    return __fdividef(std::exchange(scale, next), next);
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
    if constexpr (kBlock) ahead = look_ahead(p, 1);
  }

  // The main loops for a scale at each block. Here a warpgroup rescales while its neighbour multiplies.
  ENCFUSE_DEVICE void multiply_one_slab(const LinearParams& p, Linear::Shared& shared, Cursor& cursor,
                                        int warpgroup_row, Slab& sums) {
    static_assert(kBlock == kPanelColumns<e4m3> && Tiles::kTeams == 1);
    move_to(scale);
#pragma unroll 1
    for (int first = 0; first < p.panels; first += kBlocksAhead) {
      const Ahead upcoming = std::exchange(ahead, look_ahead(p, first + 1 + kBlocksAhead));
#pragma unroll
      for (int i = 0; i < kBlocksAhead; ++i) {
        if (first + i >= p.panels) break;
        const float ratio = move_to(upcoming.scales[i]),
                    ratios[] = {of_row(ratio, 0, 0), of_row(ratio, 0, 1)};
        sums.pin();
        Linear::multiply_stage(p, shared, cursor, warpgroup_row, first + i, p.panels, sums, [&](Panel stage) {
#pragma unroll
          for (int step = 0; step < kPanelSteps; ++step) {
            wgmma::times_transposed<e4m3>(sums, stage.down(warpgroup_row).at_step(step),
                                          stage.down(p.tile_rows).at_step(step));
          }
        });
#pragma unroll
        for (int k = 0; k < Slab::kSize; ++k) sums[k] *= ratios[Slab::half(k)];
      }
    }
  }

  // Here one slab is rescaled while the other multiplies. That is slower, but leaves a second team free for
  // the epilogue. Returns the last slot, which it has not released.
  ENCFUSE_DEVICE int multiply_two_slabs(const LinearParams& p, Linear::Shared& shared, Cursor& cursor,
                                        Sums& sums) {
    static_assert(Tiles::kTeamWarpgroups == 1);
    constexpr int kStageBlocks = kPanelColumns<e4m3> / kBlock, kSteps = kPanelSteps / kStageBlocks;
    move_to(scale);
    float ratio = 1.0f;
    int slot = -1;
    Panel stage;

    // The other slab's products end behind this one's first two.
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

    // Unrolled, since ptxas would serialise all products if one were still running at a loop's end.
    int first = 0;
    auto multiply_in_runs_of = [&]<int kCount>() {
#pragma unroll 1
      for (; first + kCount <= kStageBlocks * p.panels; first += kCount) {
        const Ahead upcoming = std::exchange(ahead, look_ahead(p, first + 1 + kCount));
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
          ratio = move_to(upcoming.scales[i]);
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
