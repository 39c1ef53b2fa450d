// A matrix product in FP8: how its scales come in, and an epilogue that quantises its result.
#pragma once

#include "fp8.cuh"
#include "linear_epilogue.cuh"

namespace encfuse {

template <class Linear, class Tiles, class Operand>
struct Fp8Loop;

template <class Linear, class Tiles, class T, bool kByStage>
struct Fp8Loop<Linear, Tiles, Fp8<T, kByStage>> {
  using Params = LinearParams;
  using Sums = Linear::Sums;
  using Slab = Accumulator<Tiles::kColumns>;

  // The input scales of one of a lane's rows. Rows past the end stand for the last.
  static ENCFUSE_DEVICE const float* scales_of(const Params& p, int warp_row, int slab, int half) {
    const int row = min(warp_row + slab * kWarpgroupRows + Slab::row(2 * half), p.rows - 1);
    return p.input_scales + int64_t{row} * (kByStage ? p.panels : 1);
  }

  // Each stage is summed from zero, and then scaled and added up in fp32, which also spares a deep product
  // the tensor cores' short FP8 accumulator. One warpgroup adds while the other multiplies.
  static ENCFUSE_DEVICE void add_stages(const Params& p, Linear::Shared& shared, Cursor& cursor, int warp_row,
                                        int warpgroup_row, Slab& totals) {
    static_assert(Tiles::kSlabs == 1 && Tiles::kTeams == 1);
    const float* const rows[] = {scales_of(p, warp_row, 0, 0), scales_of(p, warp_row, 0, 1)};
    float next[] = {rows[0][0], rows[1][0]};
    Slab fresh;
#pragma unroll 1
    for (int panel = 0; panel < p.panels; ++panel) {
      const Panel stage = Panel::at(shared.stage(p, cursor.slot));
      Handoff& handoff = shared.handoffs[cursor.slot];
      handoff.wait_until_full(cursor);
      wgmma::begin();
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step) {
        wgmma::times_transposed<e4m3>(fresh, stage.down(warpgroup_row).at_step(step),
                                      stage.down(p.tile_rows).at_step(step), step > 0);
      }
      wgmma::commit();
      cursor.advance();
      const float scales[] = {next[0], next[1]};
      const int following = min(panel + 1, p.panels - 1);
      next[0] = rows[0][following], next[1] = rows[1][following];
      wgmma::wait();
      fresh.pin();
      handoff.template release<Tiles::kClusterSize>();
#pragma unroll
      for (int i = 0; i < Slab::kSize; ++i) totals[i] = fmaf(fresh[i], scales[Slab::half(i)], totals[i]);
    }
  }

  // Turns the products of the values into those of the operands, plus the bias.
  template <class WarpEpilogue>
  static ENCFUSE_DEVICE void unscale(const Params& p, const LinearTile& t, int warp_row,
                                     const WarpEpilogue& epilogue, Sums& sums) {
    constexpr int kWeightSize = Linear::kOutputColumns / 2;
    float row_scales[Tiles::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Tiles::kSlabs; ++i)
      row_scales[i / 2][i % 2] = kByStage ? 1.0f : *scales_of(p, warp_row, i / 2, i % 2);
    Sums biases;
    epilogue.load_bias(biases);
#pragma unroll
    for (int weight = 0; weight < Linear::kWeightsInTile; ++weight) {
      const auto column_scales = BiasRow<f32, Linear::kOutputColumns>::load(
          p.weight_scales[t.product + weight] + t.column, p.columns - t.column);
#pragma unroll
      for (int slab = 0; slab < Tiles::kSlabs; ++slab) {
#pragma unroll
        for (int i = weight * kWeightSize; i < (weight + 1) * kWeightSize; ++i) {
          sums[slab][i] = fmaf(sums[slab][i] * row_scales[slab][Slab::half(i)],
                               column_scales[i % kWeightSize], biases[slab][i]);
        }
      }
    }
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
    static_assert(kTileColumns == kPanelColumns<e4m3> * (Plain::kIsGated ? 2 : 1));
    float* scales;

    ENCFUSE_DEVICE Warp(const LinearParams& p, const LinearTile& t, int warp_row)
        : Base(p, t, warp_row),
          scales(p.output_scales + int64_t{t.row + warp_row} * p.column_tiles.value +
                 t.column / kPanelColumns<e4m3>) {}

    ENCFUSE_DEVICE void finish(const typename Base::Sums& sums, uint8_t* staging) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Hidden hidden;
        float ceilings[2] = {}, reciprocals[2];
#pragma unroll
        for (int i = 0; i < Hidden::kSize; ++i) {
          hidden[i] = activate<kActivation, T>(sums[slab][i]);
          if constexpr (Plain::kIsGated) hidden[i] *= sums[slab][Hidden::kSize + i];
          ceilings[Hidden::half(i)] = fmaxf(ceilings[Hidden::half(i)], fabsf(hidden[i]));
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Scale scale(lanes_max<4>(ceilings[half]));
          const int row = slab * kWarpgroupRows + Hidden::row(2 * half);
          if (lane_index() % 4 == 0 && row < this->rows)
            scales[row * this->p.column_tiles.value] = scale.value;
          reciprocals[half] = scale.reciprocal;
        }
        Packet<e4m3> vectors[Base::Strip::kVectors];
        Base::Strip::transpose(0, staging, vectors,
                               [&](int i) { return hidden[i] * reciprocals[Hidden::half(i)]; });
        this->for_each_vector(slab, [&](int i, int at) { vectors[i].store(this->output + at); });
      }
    }
  };
};

}  // namespace encfuse
