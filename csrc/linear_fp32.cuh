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
#pragma unroll
  for (int i = 0; i < 3 * kPanelSteps; ++i)
    multiply(i / kPanelSteps == 0, i / kPanelSteps == 1, i % kPanelSteps, i > 0);
}

// For few rows, where a pass of its own over the weight would take longer than the product. It is computed
// transposed, so that the tensor cores' 64 rows are the weight's and none is wasted. A warpgroup cuts the
// weight in its registers, and the input in place; the input's low pieces go below the weight.
template <int kRows>
ENCFUSE_DEVICE void multiply_pieces(Accumulator<kRows>& fresh, uint8_t* stage, int warp) {
  constexpr int kLowRow = kRows + kWarpgroupRows, kWarpgroupThreads = 4 * kWarpSize;
  constexpr int kPackets = ceil_div(kRows, 16);
  auto has_packet = [&](int i) { return 16 * i + 16 <= kRows || warp % 4 < 2; };
  auto place = [&](int i) { return stage + (i * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads) * 16; };
  Packet<f32> packets[kPackets];
  Fragment whole[kPanelSteps];
#pragma unroll
  for (int i = 0; i < kPackets && has_packet(i); ++i) packets[i] = Packet<f32>::load(place(i));
  const int row = kRows + warp % 4 * kWarpRows + lane_index() % 16;
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step)
    whole[step] = Fragment::load(stage + swizzled(row, 2 * step + lane_index() / 16));
#pragma unroll
  for (int i = 0; i < kPackets && has_packet(i); ++i) {
    const auto [high, low] = Pieces::of<false>(packets[i].words);
    high.store(place(i)), low.store(place(i) + kLowRow * kPanelRowBytes);
  }
  Pieces left[kPanelSteps];
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    left[step] = Pieces::of<false>(whole[step].words);
    left[step].high.pin(), left[step].low.pin();
  }
  fence_async_proxy();
  Turns<true>::take(warp / 4);  // which also waits for the warpgroup's own stores
  wgmma::begin();
  issue_three_products([&](bool is_left_low, bool is_right_low, int step, bool accumulate) {
    const Panel right = Panel::at(stage).down(is_right_low * kLowRow).at_step(step);
    wgmma::times_transposed<tf32>(fresh, is_left_low ? left[step].low : left[step].high, right, accumulate);
  });
  wgmma::commit();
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
  using Slab = Accumulator<Linear::kTeamColumns>;

  using Transposed = Accumulator<Tiles::kRows>;
  using TeamSums = float[Tiles::kRows][Tiles::kColumns + 4];  // padded, to spread over the banks

  static ENCFUSE_DEVICE TeamSums* team_sums(const Params& p, Shared& shared) {
    return reinterpret_cast<TeamSums*>(shared.staging(p, Linear::Block::kComputeWarps));
  }

  static ENCFUSE_DEVICE float bias_at(const Params& p, const LinearTile& t, int tile_column) {
    const auto* bias = static_cast<const float*>(p.biases[t.product + tile_column / Linear::kOutputColumns]);
    const int column = t.column + tile_column % Linear::kOutputColumns;
    return bias && t.split == 0 && column < p.columns ? bias[column] : 0.0f;
  }

  // Cutting takes a warpgroup longer than multiplying, so two work on one tile, each in its own slots.
  // Each leaves its sums in shared memory, the first with the bias.
  static ENCFUSE_DEVICE void add_pieces(const Params& p, Shared& shared, Cursor own, const LinearTile& t,
                                        int warp) {
    static_assert(Tiles::kColumns == kWarpgroupRows && Tiles::kDepthTeams == 2);
    const int team = warp / 4;
    auto column = [&](int i) { return warp % 4 * kWarpRows + Transposed::row(i); };
    float biases[2] = {};
    if (team == 0) biases[0] = bias_at(p, t, column(0)), biases[1] = bias_at(p, t, column(2));
    Transposed sums{}, fresh;
    const int first = (team + Tiles::kDepthTeams - own.slot % Tiles::kDepthTeams) % Tiles::kDepthTeams;
    own.step(first);
    // Both teams take as many turns, if need be an idle one, or racecheck loses the order of later barriers.
    const int turns = round_up(t.panels, 2);
    Turns<true>::pass(team, first == 1);
#pragma unroll 1
    for (int panel = first; panel < t.panels; panel += Tiles::kDepthTeams, own.step(Tiles::kDepthTeams)) {
      shared.handoffs[own.slot].wait_until_full(own);
      multiply_pieces(fresh, shared.stage(p, own.slot), warp);
      Turns<true>::pass(team, panel + 1 < turns);
      wgmma::wait();
      fresh.pin();
      shared.handoffs[own.slot].release();
      sums += fresh;
    }
    if (first == 1 && t.panels < turns) Turns<true>::take(team);
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i)
      team_sums(p, shared)[team][sums.column(i)][column(i)] = sums[i] + biases[sums.half(i)];
  }

  static ENCFUSE_DEVICE void add_teams(const Params& p, Shared& shared, int warp, Slab& sums) {
#pragma unroll
    for (int i = 0; i < Slab::kSize; i += 2) {
      constexpr int kShare = Linear::kTeamColumns / Linear::kWeightsInTile;  // of each weight
      const int row = min(warp % 4 * kWarpRows + sums.row(i), Tiles::kRows - 1), weight = 2 * i / kShare;
      const int column = weight * (Linear::kOutputColumns - kShare) + warp / 4 * kShare + sums.column(i);
#pragma unroll
      for (int team = 0; team < Tiles::kDepthTeams; ++team) {
        const auto pair = Vector<f32, 2>::load(team_sums(p, shared)[team][row] + column);
        sums[i] = team ? sums[i] + pair[0] : pair[0], sums[i + 1] = team ? sums[i + 1] + pair[1] : pair[1];
      }
    }
  }

  // `fresh` ends as the last stage's sums.
  static ENCFUSE_DEVICE void add_halves(const Params& p, Shared& shared, Cursor& cursor, int panels,
                                        int warpgroup_row, Slab& totals, Slab& fresh) {
    int panel = 0;
#pragma unroll 1
    do {
      Linear::multiply_stage(p, shared, cursor, warpgroup_row, panel, panels, fresh, [&](Panel stage) {
        multiply_halves(fresh, stage.down(warpgroup_row), p.tile_rows, stage.down(2 * p.tile_rows));
      });
      totals += fresh;
    } while (++panel < panels);
  }

  template <class WarpEpilogue>
  static ENCFUSE_DEVICE void multiply(const Params& p, Shared& shared, Cursor& cursor, const LinearTile& t,
                                      int warp, WarpEpilogue& epilogue, Sums& sums) {
    const PlainOperands<Linear::kTeamColumns, Linear::kWeightsInTile> plain{
        p.plain_inputs[t.product],
        p.plain_weights + t.product,
        t.row + warp % Linear::kTeamWarps * kWarpRows,
        min(p.rows, t.row + p.tile_rows),
        Linear::share_of(t, warp).column,
        p.columns};
    unsigned doubtful = 0;
    if constexpr (Linear::kInPieces) {
      add_pieces(p, shared, cursor, t, warp);
      cutlass::arch::NamedBarrier::sync(Linear::kComputeThreads, 0);
      add_teams(p, shared, warp, sums[0]);
    } else {
      Slab totals{}, last;
      add_halves(p, shared, cursor, t.panels, warp / 4 * kWarpgroupRows, totals, last);
      epilogue.load_bias(sums);
      doubtful = plain.unscale(totals, last, t.panels, sums[0]);
    }
    if (p.is_plain || !plain.are_finite(sums[0])) doubtful = plain.kAllBlocks;
    if (doubtful) {
      Sums starts;
      epilogue.load_bias(starts);
      plain.redo(doubtful, t.first_panel * Linear::kStageDepth,
                 min((t.first_panel + t.panels) * Linear::kStageDepth, p.depth), starts[0], sums[0]);
    }
  }
};

}  // namespace encfuse
