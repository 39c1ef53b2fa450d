// input @ weight.T for up to three weights: a persistent kernel in which one warp loads and the others
// multiply.
#pragma once

#include "dependent_launch.cuh"
#include "linear_epilogue.cuh"
#include "linear_fp32.cuh"
#include "linear_fp8.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace encfuse {

// How a block's warpgroups share the work. A team of `kTeamWarpgroups` computes one tile. Two teams take
// turns at the tensor cores, so that one's epilogue hides behind the other's products. The blocks of a
// cluster take tiles one above the other, and share the loads of the weight. With several `kDepthTeams`, the
// teams take the stages of one tile in turn.
template <int kRows_, int kColumns_, int kTeamWarpgroups_, int kTeams_, int kClusterSize_, int kBlocksPerSm_,
          int kDepthTeams_>
struct Tiling {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kTeamWarpgroups = kTeamWarpgroups_;
  static constexpr int kTeams = kTeams_, kClusterSize = kClusterSize_, kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kDepthTeams = kDepthTeams_;
  static constexpr int kSlabs =
      ceil_div(kRows / kTeamWarpgroups, kWarpgroupRows);  // a warpgroup's accumulators
  static_assert(kSlabs * kTeamWarpgroups * kWarpgroupRows == kRows || kDepthTeams > 1);
  static_assert(kTeams == 1 || (kTeams == 2 && kTeamWarpgroups == 1));
};

// With `kCounted`, tiles past `*live_rows` are left out. They come last in the order of tiles.
template <class Operand, class Tiles, class Epilogue, bool kCounted = false>
struct Linear {
  using Params = LinearParams;
  using T = Stored<Operand>;
  static constexpr bool kIsFp32 = std::is_same_v<Operand, f32>;
  static constexpr bool kInPieces = kIsFp32 && Tiles::kDepthTeams > 1, kIsHalved = kIsFp32 && !kInPieces;
  static_assert(!kIsFp32 || (Tiles::kSlabs == 1 && Tiles::kTeams == 1));
  using Multiplied = std::conditional_t<kIsFp8<Operand>, e4m3, Operand>;
  static constexpr int kStagePanels = kIsHalved ? 2 : 1,
                       kStageDepth = kStagePanels * kPanelColumns<Stored<Multiplied>>;
  using Block = Roles<Tiles::kTeams * Tiles::kDepthTeams * Tiles::kTeamWarpgroups, Tiles::kBlocksPerSm>;
  static constexpr int kThreads = Block::kThreads, kBlocksPerSm = Tiles::kBlocksPerSm;
  static constexpr int kClusterSize = Tiles::kClusterSize;
  static constexpr int kWeightsInTile = Epilogue::kWeightsInTile,
                       kOutputColumns = Tiles::kColumns / kWeightsInTile;
  static constexpr int kTeamWarps = 4 * Tiles::kTeamWarpgroups,
                       kComputeThreads = Block::kComputeWarps * kWarpSize;

  // A stage is an input panel of `tile_rows` rows above a weight panel. The tensor cores read `kRows` rows
  // regardless: the surplus is whatever follows in shared memory, and reaches only rows that are not stored.
  // In fp32, halves have two panels of each operand, and pieces a second panel of the input.
  struct alignas(1024) Shared {
    Handoff handoffs[kMaxStages];

    ENCFUSE_DEVICE uint8_t* stage(const Params& p, int slot) {
      return reinterpret_cast<uint8_t*>(this + 1) + slot * (stage_rows(p) * kPanelRowBytes);
    }
    ENCFUSE_DEVICE uint8_t* staging(const Params& p, int warp) {
      return stage(p, p.stages) + warp * Epilogue::template kWarpStagingBytes<T>;
    }
  };

  static ENCFUSE_DEVICE int loaded_rows(const Params& p) {
    return kStagePanels * (p.tile_rows + Tiles::kColumns);
  }
  static ENCFUSE_DEVICE int stage_rows(const Params& p) {
    return loaded_rows(p) + (kInPieces ? Tiles::kRows : 0);
  }

  // The block's `index`th tile. Neighbouring blocks share rows, so the input leaves device memory once.
  static ENCFUSE_DEVICE LinearTile tile(const Params& p, int index) {
    int work = (blockIdx.x + index * gridDim.x) / kClusterSize;
    LinearTile t;
    t.column = p.column_tiles.peel(work) * kOutputColumns;
    t.product = p.products.peel(work);
    t.split = p.splits.peel(work);
    t.row = (work * kClusterSize + blockIdx.x % kClusterSize) * p.tile_rows;
    t.first_panel = t.split * p.panels_per_split;
    t.panels = min(p.panels_per_split, p.panels - t.first_panel);
    return t;
  }

  static ENCFUSE_DEVICE bool has_tile(const Params& p, int index) {
    const bool exists = blockIdx.x + index * gridDim.x < p.tiles;
    if constexpr (!kCounted) return exists;
    // The blocks of a cluster load for each other, so the first decides for all.
    return exists && tile(p, index).row - int(blockIdx.x % kClusterSize) * p.tile_rows < *p.live_rows;
  }

  static ENCFUSE_DEVICE void load(const Params& p, Shared& shared) {
    if (kCounted && !has_tile(p, 0)) return;
    LinearTile t = tile(p, 0);
    auto depth = [&](int panel, int part) {
      return (t.first_panel + panel) * kStageDepth + part * kPanelColumns<T>;
    };
    auto load_weight = [&](int panel, int slot) {
      shared.handoffs[slot].expect(loaded_rows(p) * kPanelRowBytes);
#pragma unroll
      for (int i = 0; i < kStagePanels * kWeightsInTile; ++i) {
        uint8_t* destination =
            shared.stage(p, slot) + (kStagePanels * p.tile_rows + i * kOutputColumns) * kPanelRowBytes;
        p.weights[t.product + i % kWeightsInTile].template load_in_turn<kClusterSize>(
            panel + i, destination, shared.handoffs[slot].arrival(), depth(panel, i / kWeightsInTile),
            t.column);
      }
    };
    auto load_input = [&](int panel, int slot) {
#pragma unroll
      for (int i = 0; i < kStagePanels; ++i) {
        uint8_t* destination = shared.stage(p, slot) + i * p.tile_rows * kPanelRowBytes;
        auto load_at = [&](auto... rows) {
          p.inputs[t.product].load(destination, shared.handoffs[slot].arrival(), depth(panel, i), rows...);
        };
        if constexpr (Epilogue::kSequenceRows) {
          load_at(0, t.row / Epilogue::kSequenceRows);
        } else {
          load_at(t.row);
        }
      }
    };

    // While the predecessor runs, start on the weight. More than this would slow the predecessor down.
    constexpr int kPreloadedBytes = 48 * 1024,
                  kPreloadedPanels = kPreloadedBytes / (kStagePanels * Tiles::kColumns * kPanelRowBytes);
    const int preloaded = p.weights_are_ready ? min(min(p.stages, t.panels), kPreloadedPanels) : 0;
    int panel;
#pragma unroll 1
    for (panel = 0; panel < preloaded; ++panel) load_weight(panel, panel);
    wait_for_predecessor();
#pragma unroll 1
    for (panel = 0; panel < preloaded; ++panel) load_input(panel, panel);

    Cursor cursor = preloaded < p.stages ? Cursor{p.stages, preloaded} : Cursor{p.stages, 0, 1};
    // Later kernels' weights go a step at a time, or they would hold up this one's loads.
    auto prefetch_step = [&](int step) {
#pragma unroll
      for (const Prefetch& weight : p.later_weights) weight.issue(blockIdx.x * p.prefetch_steps + step);
    };
    for (int index = 1;; ++index) {
#pragma unroll 1
      for (; panel < t.panels; ++panel, cursor.advance()) {
        if (t.panels - panel < p.prefetch_steps) prefetch_step(t.panels - panel);
        shared.handoffs[cursor.slot].wait_until_empty(cursor);
        load_weight(panel, cursor.slot);
        load_input(panel, cursor.slot);
      }
      if (!has_tile(p, index)) break;
      t = tile(p, index);
      panel = 0;
    }
    prefetch_step(0);
  }

  // Teams that have shared a tile's depth share the columns of its epilogue.
  static constexpr int kTeamColumns = Tiles::kColumns / Tiles::kDepthTeams;
  using Sums = Accumulator<kTeamColumns>[Tiles::kSlabs];

  static ENCFUSE_DEVICE LinearTile share_of(LinearTile t, int warp) {
    if constexpr (kInPieces) t.column += warp / 4 * (kTeamColumns / kWeightsInTile);
    return t;
  }

  static ENCFUSE_DEVICE void pin(Sums& sums) {
#pragma unroll
    for (int slab = 0; slab < Tiles::kSlabs; ++slab) sums[slab].pin();
  }

  // Issues a tile's products, and returns the slot that the last of them, still running, reads. A warpgroup
  // can queue only one product, so all that the next stage needs is worked out between two of this stage's.
  static ENCFUSE_DEVICE int multiply(const Params& p, Shared& shared, Cursor& cursor, int panels,
                                     int warpgroup_row, Sums& sums) {
    const Panel first_stage = Panel::at(shared.stage(p, 0));
    Panel stage = first_stage.down(cursor.slot * stage_rows(p));
    pin(sums);
    shared.handoffs[cursor.slot].wait_until_full(cursor);
#pragma unroll 1
    for (int previous = -1;;) {
      const Panel input = stage.down(warpgroup_row), weight = stage.down(p.tile_rows);
      auto step = [&](int number) {
#pragma unroll
        for (int slab = 0; slab < Tiles::kSlabs; ++slab) {
          wgmma::times_transposed<Multiplied>(sums[slab], input.down(slab * kWarpgroupRows).at_step(number),
                                              weight.at_step(number));
        }
      };
      wgmma::begin();
      step(0);
      const int slot = cursor.slot;
      cursor.advance();
      step(1);
      const bool next_is_full = shared.handoffs[cursor.slot].is_full(cursor);
      step(2);
      stage = first_stage.down(cursor.slot * stage_rows(p));
      step(3);
      wgmma::commit();
      wgmma::wait<1>();
      if (previous >= 0) shared.handoffs[previous].template release<kClusterSize>();
      previous = slot;
      if (--panels == 0) return slot;
      if (!next_is_full) shared.handoffs[cursor.slot].wait_until_full(cursor);
    }
  }

  // For the loops that work on their sums after every stage.
  template <class Issue>
  static ENCFUSE_DEVICE void multiply_stage(const Params& p, Shared& shared, Cursor& cursor,
                                            int warpgroup_row, int panel, int panels,
                                            Accumulator<kTeamColumns>& sums, Issue issue) {
    using Order = Turns<Tiles::kTeamWarpgroups == 2>;
    const int warpgroup = warpgroup_row / kWarpgroupRows;
    Handoff& handoff = shared.handoffs[cursor.slot];
    Order::pass(warpgroup, warpgroup == 1 && panel == 0);
    handoff.wait_until_full(cursor);
    Order::take(warpgroup);
    wgmma::begin();
    issue(Panel::at(shared.stage(p, cursor.slot)));
    wgmma::commit();
    Order::pass(warpgroup, warpgroup == 0 || panel + 1 < panels);
    cursor.advance();
    wgmma::wait();
    sums.pin();
    handoff.template release<kClusterSize>();
  }

  // Multiplies in this team's turn at the tensor cores, and waits for the sums.
  template <class Multiply>
  static ENCFUSE_DEVICE void take_turn(const Params& p, Shared& shared, Cursor& cursor, int index, int team,
                                       int panels, Sums& sums, Multiply multiply) {
    using Order = Turns<Tiles::kTeams == 2>;
    if (Tiles::kTeams == 2 && index > 0) {
      cursor.advance(panels);  // the other team's; depth is never split between two teams
      Order::take(team);
    }
    const int last_slot = multiply();
    if constexpr (Tiles::kTeams == 2) Order::pass(team, has_tile(p, index + 1));
    wgmma::wait();
    pin(sums);
    shared.handoffs[last_slot].template release<kClusterSize>();
  }

  static ENCFUSE_DEVICE void compute(const Params& p, Shared& shared, int warp) {
    const int team = Tiles::kTeams == 1 ? 0 : warp / kTeamWarps;
    const int warpgroup_row =
        Tiles::kTeamWarpgroups == 1 ? 0 : warp % kTeamWarps / 4 * Tiles::kSlabs * kWarpgroupRows;
    // A second set of sums, or the scales, leave the epilogue fewer.
    constexpr int kRegisters = Block::kComputeRegisters - (kIsHalved         ? Tiles::kColumns / 2 + 48
                                                           : kIsFp8<Operand> ? 32
                                                                             : 0);
    Cursor cursor{p.stages};
    if (!p.weights_are_ready) wait_for_predecessor();

    for (int index = team; has_tile(p, index); index += Tiles::kTeams) {
      const LinearTile t = tile(p, index);
      const int warp_row = warpgroup_row + warp % 4 * kWarpRows;
      typename Epilogue::template Warp<T, kTeamColumns, Tiles::kSlabs, kRegisters> epilogue(
          p, share_of(t, warp), warp_row);
      Sums sums;
      if constexpr (!kIsFp32 && !kIsFp8<Operand>) epilogue.load_bias(sums);
      wait_for_predecessor();
      let_successor_start();
      if constexpr (!kInPieces) epilogue.start();

      auto multiply_plainly = [&] { return multiply(p, shared, cursor, t.panels, warpgroup_row, sums); };
      if constexpr (kIsFp32) {
        Fp32Loop<Linear, Tiles>::multiply(p, shared, cursor, t, warp, epilogue, sums);
      } else if constexpr (kIsFp8<Operand>) {
        Fp8Scales<Linear, Tiles, Epilogue, T, kScaleBlock<Operand>> scales(p, t, warp_row,
                                                                           shared.staging(p, warp));
#pragma unroll
        for (auto& slab : sums) slab = {};
        if constexpr (kScaleBlock<Operand> && Tiles::kSlabs == 1) {
          scales.multiply_one_slab(p, shared, cursor, warpgroup_row, sums[0]);
        } else if constexpr (kScaleBlock<Operand>) {
          take_turn(p, shared, cursor, index, team, t.panels, sums,
                    [&] { return scales.multiply_two_slabs(p, shared, cursor, sums); });
        } else {
          take_turn(p, shared, cursor, index, team, t.panels, sums, multiply_plainly);
        }
        // Without a branch, ptxas defers these products, and spills the scales that they wait with.
        if (p.rows > 0) scales.unscale(sums);
      } else {
        take_turn(p, shared, cursor, index, team, t.panels, sums, multiply_plainly);
      }
      if constexpr (kInPieces) epilogue.start();  // there were no registers for it before
      if (kInPieces && has_tile(p, index + 1)) {
        cursor.advance(t.panels);
        cutlass::arch::NamedBarrier::sync(kComputeThreads, 0);  // the teams' sums have been read
      }
      epilogue.finish(sums, shared.staging(p, warp));
    }
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == Block::kComputeWarps * kWarpSize) {
      const int product = tile(p, 0).product;
      p.weights[product].prefetch_descriptor();
      p.inputs[product].prefetch_descriptor();
    }
    set_up_barriers<kClusterSize>([&] {
#pragma unroll
      for (Handoff& handoff : shared.handoffs) handoff.init(1, kTeamWarps * kClusterSize);
    });
    if constexpr (kCounted) wait_for_predecessor();
    Block::run(
        [&] {
          if (cute::elect_one_sync()) load(p, shared);
          __syncwarp();
        },
        [&](int warp) { compute(p, shared, warp); },
        [&](int warp) {
          if constexpr (sizeof(T) == 2)
            p.later_casts.cast_on_the_side<f32, T>(blockIdx.x * Block::kSpareWarps + warp,
                                                   gridDim.x * Block::kSpareWarps);
        });
    // A block must outlive its neighbours' arrivals at its barriers, which a relaxed sync would not await.
    if constexpr (kClusterSize > 1) cute::cluster_sync();
  }
};

}  // namespace encfuse
