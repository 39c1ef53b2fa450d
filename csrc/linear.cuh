// input @ weight.T for up to three weights: a persistent kernel in which one warp loads and the others
// multiply.
#pragma once

#include "dependent_launch.cuh"
#include "linear_epilogue.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace encfuse {

// How a block's warpgroups share the work. A team of `kTeamWarpgroups` computes one tile. Two teams take
// turns at the tensor cores, so that one's epilogue hides behind the other's products. The blocks of a
// cluster take tiles one above the other and share the loading of the weight.
template <int kRows_, int kColumns_, int kTeamWarpgroups_, int kTeams_, int kClusterSize_, int kBlocksPerSm_>
struct Tiling {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kTeamWarpgroups = kTeamWarpgroups_;
  static constexpr int kTeams = kTeams_, kClusterSize = kClusterSize_, kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kSlabs = kRows / kTeamWarpgroups / kWarpgroupRows;  // accumulators of a warpgroup
  static_assert(kSlabs * kTeamWarpgroups * kWarpgroupRows == kRows);
  static_assert(kColumns % (8 * kClusterSize) == 0,
                "each block's share of the weight is whole swizzle atoms");
  static_assert(kTeams == 1 || kTeams == 2);
};

template <class T, class Tiles, class Epilogue>
struct Linear {
  using Params = LinearParams;
  using Block = Roles<Tiles::kTeams * Tiles::kTeamWarpgroups, Tiles::kBlocksPerSm>;
  static constexpr int kThreads = Block::kThreads, kBlocksPerSm = Tiles::kBlocksPerSm;
  static constexpr int kClusterSize = Tiles::kClusterSize;
  static constexpr int kTeamWarps = 4 * Tiles::kTeamWarpgroups;
  static constexpr int kWeightBytes = Tiles::kColumns * kPanelRowBytes;

  // A stage is an input panel of `tile_rows` rows and a weight panel. The tensor cores read `kRows` rows
  // regardless: the surplus is whatever follows in shared memory, and reaches only rows that are not stored.
  struct Shared {
    int input_bytes, stages;

    ENCFUSE_DEVICE int stage_bytes() const { return input_bytes + kWeightBytes; }
    ENCFUSE_DEVICE uint8_t* input(int stage) const { return shared_memory() + stage * stage_bytes(); }
    ENCFUSE_DEVICE uint8_t* weight(int stage) const { return input(stage) + input_bytes; }
    ENCFUSE_DEVICE uint8_t* staging(int warp) const { return input(stages) + warp * kStagingBytes; }
    ENCFUSE_DEVICE Handoff& handoff(int stage) const {
      return reinterpret_cast<Handoff*>(staging(Block::kComputeWarps))[stage];
    }
  };

  // The block's `index`th tile. Neighbouring blocks share rows, so the input leaves device memory once.
  static ENCFUSE_DEVICE LinearTile tile(const Params& p, int index) {
    const unsigned column_tiles = ceil_div(p.columns, Tiles::kColumns);
    unsigned work = (blockIdx.x + index * gridDim.x) / kClusterSize;
    LinearTile t;
    t.column = work % column_tiles * Tiles::kColumns, work /= column_tiles;
    t.product = work % p.products, work /= p.products;
    t.split = work % p.splits, work /= p.splits;
    t.row = (work * kClusterSize + blockIdx.x % kClusterSize) * p.tile_rows;
    t.first_panel = t.split * p.panels_per_split;
    t.panels = min(p.panels_per_split, ceil_div(p.depth, kPanelColumns) - t.first_panel);
    return t;
  }

  static ENCFUSE_DEVICE bool has_tile(const Params& p, int index) {
    return blockIdx.x + index * gridDim.x < p.tiles;
  }

  static ENCFUSE_DEVICE void load(const Params& p, const Shared& shared) {
    constexpr int kShare = Tiles::kColumns / kClusterSize;
    const int share = blockIdx.x % kClusterSize * kShare;
    auto load_weight = [&](const LinearTile& t, int panel, int stage) {
      Handoff& handoff = shared.handoff(stage);
      handoff.expect(shared.stage_bytes());
      p.weights[t.product].multicast<kClusterSize>(shared.weight(stage) + share * kPanelRowBytes,
                                                   handoff.arrival(), (t.first_panel + panel) * kPanelColumns,
                                                   t.column + share);
    };

    // While the predecessor runs, fill the stages with the weight and bring the rest of it into L2.
    LinearTile t = tile(p, 0);
    p.input.prefetch_descriptor();
    int preloaded = p.weights_are_ready ? min(p.stages, t.panels) : 0;
    for (int panel = 0; panel < preloaded; ++panel) load_weight(t, panel, panel);
    if (t.row == 0) {
      for (int panel = preloaded; panel < t.panels; ++panel) {
        p.weights[t.product].prefetch((t.first_panel + panel) * kPanelColumns, t.column + share);
      }
    }
    wait_for_predecessor();

    Cursor cursor{p.stages};
    for (int index = 1;; ++index) {
      for (int panel = 0; panel < t.panels; ++panel, cursor.advance()) {
        Handoff& handoff = shared.handoff(cursor.slot);
        if (panel >= preloaded) {
          handoff.wait_until_empty(cursor);
          load_weight(t, panel, cursor.slot);
        }
        p.input.load(shared.input(cursor.slot), handoff.arrival(), (t.first_panel + panel) * kPanelColumns,
                     t.row);
      }
      if (!has_tile(p, index)) break;
      t = tile(p, index);
      preloaded = 0;
    }
  }

  static ENCFUSE_DEVICE void compute(const Params& p, const Shared& shared, int warp) {
    const int team = warp / kTeamWarps;
    const int warpgroup_row = warp % kTeamWarps / 4 * Tiles::kSlabs * kWarpgroupRows;
    const int warp_row = warpgroup_row + warp % 4 * kWarpRows;
    constexpr int kTurnThreads = Block::kComputeWarps * kWarpSize;

    Cursor cursor{p.stages};
    if (!has_tile(p, team)) return;
    LinearTile t = tile(p, team);
    Epilogue::prefetch(p, t, Tiles::kColumns);
    wait_for_predecessor();
    let_successor_start();

    for (int index = team;;) {
      Accumulator<Tiles::kColumns> sums[Tiles::kSlabs];
      typename Epilogue::template Warp<T, Tiles::kColumns, Tiles::kSlabs, Block::kComputeRegisters> epilogue(
          p, t, warp_row);
      epilogue.start(sums);

      if (Tiles::kTeams == 2 && index > 0) {
        cursor.advance(t.panels);  // the other team's; depth is never split between two teams
        cutlass::arch::NamedBarrier::sync(kTurnThreads, team);
      }
      for (auto& slab : sums) slab.pin();
      int previous = 0, panel = 0;
#pragma unroll 1
      do {
        const Panel input = Panel::at(shared.input(cursor.slot)).down(warpgroup_row);
        const Panel weight = Panel::at(shared.weight(cursor.slot));
        shared.handoff(cursor.slot).wait_until_full(cursor);
        wgmma::begin();
#pragma unroll
        for (int depth = 0; depth < kPanelColumns; depth += kStepDepth) {
#pragma unroll
          for (int slab = 0; slab < Tiles::kSlabs; ++slab) {
            wgmma::times_transposed<T>(sums[slab], input.down(slab * kWarpgroupRows).right(depth),
                                       weight.right(depth));
          }
        }
        wgmma::commit();
        wgmma::wait<1>();
        if (panel > 0) shared.handoff(previous).template release<kClusterSize>();
        previous = cursor.slot;
        cursor.advance();
      } while (++panel < t.panels);  // ptxas serialises the products of a loop that might not run
      if (Tiles::kTeams == 2 && has_tile(p, index + 1)) {
        cutlass::arch::NamedBarrier::arrive(kTurnThreads, 1 - team);
      }
      wgmma::wait();
      for (auto& slab : sums) slab.pin();
      shared.handoff(previous).template release<kClusterSize>();

      epilogue.finish(sums, shared.staging(warp));
      index += Tiles::kTeams;
      if (!has_tile(p, index)) break;
      t = tile(p, index);
    }
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    const Shared shared{p.tile_rows * kPanelRowBytes, p.stages};
    if (threadIdx.x < p.stages) shared.handoff(threadIdx.x).init(1, kTeamWarps * kClusterSize);
    publish_barriers<kClusterSize>();
    Block::run(
        [&] {
          if (cute::elect_one_sync()) load(p, shared);
          __syncwarp();
        },
        [&](int warp) { compute(p, shared, warp); });
    // A block must outlive its neighbours' arrivals at its barriers.
    if constexpr (kClusterSize > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }
};

}  // namespace encfuse
