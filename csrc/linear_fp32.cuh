// The main loops of a matrix product in fp32. A stage takes three narrower products: of TF32 pieces for few
// rows (pieces.cuh), and of fp16 halves for many (halve.cuh).
#pragma once

#include "linear_epilogue.cuh"
#include "pieces.cuh"
#include "pipeline.cuh"
#include "plain_product.cuh"
#include "wgmma.cuh"

namespace encfuse {

// `multiply(is_left_low, is_right_low, step, accumulate)` issues one product.
template <class Multiply>
ENCFUSE_DEVICE void issue_three_products(Multiply multiply) {
  wgmma::begin();
#pragma unroll
  for (int i = 0; i < 3 * kPanelSteps; ++i)
    multiply(i / kPanelSteps == 0, i / kPanelSteps == 1, i % kPanelSteps, i > 0);
  wgmma::commit();
}

// For few rows, where a pass of its own over the weight would take longer than the product. A warpgroup cuts
// the input in its registers, and the weight in place; the weight's low pieces go into the panel after it.
template <int kColumns>
ENCFUSE_DEVICE void multiply_pieces(Accumulator<kColumns>& fresh, const uint8_t* input, int input_rows,
                                    uint8_t* weight, int warp) {
  constexpr int kWeightBytes = kColumns * kPanelRowBytes, kWarpgroupThreads = 4 * kWarpSize;
  constexpr int kPackets = ceil_div(kColumns, 16);
  auto has_packet = [&](int i) { return 16 * i + 16 <= kColumns || warp % 4 < 2; };
  uint8_t* own = weight + threadIdx.x % kWarpgroupThreads * 16;
  Packet<f32> packets[kPackets];
  Fragment whole[kPanelSteps];
#pragma unroll
  for (int i = 0; i < kPackets && has_packet(i); ++i)
    packets[i] = Packet<f32>::load(own + i * 16 * kWarpgroupThreads);
  const int row = min(warp % 4 * kWarpRows + lane_index() % 16, input_rows - 1);
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step)
    whole[step] = Fragment::load(input + swizzled(row, 2 * step + lane_index() / 16));
#pragma unroll
  for (int i = 0; i < kPackets && has_packet(i); ++i) {
    const auto [high, low] = Pieces::of<false>(packets[i].words);
    high.store(own + i * 16 * kWarpgroupThreads), low.store(own + i * 16 * kWarpgroupThreads + kWeightBytes);
  }
  Pieces left[kPanelSteps];
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    left[step] = Pieces::of<false>(whole[step].words);
    left[step].high.pin(), left[step].low.pin();
  }
  fence_async_proxy();
  cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, 1 + warp / 4);
  issue_three_products([&](bool is_left_low, bool is_right_low, int step, bool accumulate) {
    const Panel right = Panel::at(weight).down(is_right_low * kColumns).at_step(step);
    wgmma::times_transposed<tf32>(fresh, is_left_low ? left[step].low : left[step].high, right, accumulate);
  });
}

// For many rows, which halve.cuh has prepared. Each operand's low halves are `*_rows` below its high ones.
template <int kColumns>
ENCFUSE_DEVICE void multiply_halves(Accumulator<kColumns>& fresh, Panel input, int input_rows, Panel weight) {
  issue_three_products([&](bool is_left_low, bool is_right_low, int step, bool accumulate) {
    wgmma::times_transposed<f16>(fresh, input.down(is_left_low * input_rows).at_step(step),
                                 weight.down(is_right_low * kColumns).at_step(step), accumulate);
  });
}

template <class Linear, class Tiles>
struct Fp32Loop {
  using Params = LinearParams;
  using Shared = Linear::Shared;
  using Sums = Linear::Sums;
  using Slab = Accumulator<Tiles::kColumns>;

  // Cutting takes a warpgroup longer than multiplying, so several work on one tile, each in its own slots.
  // The first ends with all the sums.
  static ENCFUSE_DEVICE void add_pieces(const Params& p, Shared& shared, Cursor own, int panels, int warp,
                                        Slab& sums) {
    const int team = warp / 4;
    if (team > 0) sums = {};
    Slab fresh;
    const int first = (team + Tiles::kDepthTeams - own.slot % Tiles::kDepthTeams) % Tiles::kDepthTeams;
    own.step(first);
#pragma unroll 1
    for (int panel = first; panel < panels; panel += Tiles::kDepthTeams, own.step(Tiles::kDepthTeams)) {
      uint8_t* stage = shared.stage(p, own.slot);
      shared.handoffs[own.slot].wait_until_full(own);
      multiply_pieces(fresh, stage, p.tile_rows, stage + p.tile_rows * kPanelRowBytes, warp);
      wgmma::wait();
      fresh.pin();
      shared.handoffs[own.slot].release();
      sums += fresh;
    }

    constexpr int kQuads = Slab::kSize / 4, kTeamThreads = 4 * kWarpSize;
    auto quad = [&](int of_team, int i) -> float4& {
      return reinterpret_cast<float4*>(
          shared.staging(p, 4))[((of_team - 1) * kQuads + i) * kTeamThreads + threadIdx.x % kTeamThreads];
    };
#pragma unroll
    for (int i = 0; team > 0 && i < kQuads; ++i)
      quad(team, i) = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    cutlass::arch::NamedBarrier::sync(Tiles::kDepthTeams * kTeamThreads, 0);
    if (team > 0) return;
#pragma unroll
    for (int i = 0; i < (Tiles::kDepthTeams - 1) * kQuads; ++i) {
      const float4 part = quad(1 + i / kQuads, i % kQuads);
      float* four = sums.values + i % kQuads * 4;
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
  }

  // `fresh` ends as the last stage's sums. One warpgroup adds while the other multiplies.
  static ENCFUSE_DEVICE void add_halves(const Params& p, Shared& shared, Cursor& cursor, int panels,
                                        int warpgroup_row, Slab& totals, Slab& fresh) {
#pragma unroll 1
    do {
      const Panel stage = Panel::at(shared.stage(p, cursor.slot));
      Handoff& handoff = shared.handoffs[cursor.slot];
      handoff.wait_until_full(cursor);
      multiply_halves(fresh, stage.down(warpgroup_row), p.tile_rows, stage.down(2 * p.tile_rows));
      cursor.advance();
      wgmma::wait();
      fresh.pin();
      handoff.template release<Tiles::kClusterSize>();
      totals += fresh;
    } while (--panels > 0);
  }

  template <class WarpEpilogue>
  static ENCFUSE_DEVICE void multiply(const Params& p, Shared& shared, Cursor& cursor, const LinearTile& t,
                                      int warp, WarpEpilogue& epilogue, Sums& sums) {
    const PlainOperands<Tiles::kColumns, Linear::kWeightsInTile> plain{
        p.plain_inputs[t.product],
        p.plain_weights + t.product,
        t.row + warp % Linear::kTeamWarps * kWarpRows,
        min(p.rows, t.row + p.tile_rows),
        t.column,
        p.columns};
    unsigned doubtful = 0;
    if constexpr (Linear::kInPieces) {
      add_pieces(p, shared, cursor, t.panels, warp, sums[0]);
      if (warp >= 4) return;
      epilogue.start();  // there were no registers for it before
      doubtful = plain.all_unless_finite(sums[0]);
    } else {
      Slab totals{}, last;
      add_halves(p, shared, cursor, t.panels, warp / 4 * kWarpgroupRows, totals, last);
      epilogue.load_bias(sums);
      doubtful = plain.unscale(totals, last, t.panels, sums[0]);
    }
    if (p.is_plain) doubtful = plain.kAllBlocks;
    if (doubtful) {
      Sums starts;
      epilogue.load_bias(starts);
      plain.redo(doubtful, t.first_panel * Linear::kStageDepth,
                 min((t.first_panel + t.panels) * Linear::kStageDepth, p.depth), starts[0], sums[0]);
    }
  }
};

}  // namespace encfuse
