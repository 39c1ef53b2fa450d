// Tensor-map loads into shared memory, and the barriers that hand each buffer from loader to reader and back.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "element.cuh"

namespace encfuse {

struct alignas(64) TensorMap {
  uint8_t opaque[128];

  static constexpr auto kNormalEviction = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

  ENCFUSE_DEVICE void prefetch_descriptor() const {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(this));
  }

  // Coordinates run from the innermost dimension outward. What lies outside the tensor arrives as zeros.
  template <class... Coordinates>
  ENCFUSE_DEVICE void load(void* destination, uint64_t* barrier, Coordinates... coordinates) const {
    load_hinted(false, destination, barrier, coordinates...);
  }

  // What `is_last_read` then leaves L2 first.
  template <class... Coordinates>
  ENCFUSE_DEVICE void load_hinted(bool is_last_read, void* destination, uint64_t* barrier,
                                  Coordinates... coordinates) const {
    constexpr auto kFirstEviction = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
    cute::SM90_TMA_LOAD::copy(this, barrier, is_last_read ? kFirstEviction : kNormalEviction, destination,
                              coordinates...);
  }

  // The blocks of a cluster take turns to load a box into all of them, at the same offset.
  template <int kSharers>
  ENCFUSE_DEVICE void load_in_turn(int turn, void* destination, uint64_t* barrier, int column,
                                   int row) const {
    if constexpr (kSharers == 1) {
      load(destination, barrier, column, row);
    } else if ((turn + blockIdx.x) % kSharers == 0) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(this, barrier, (1 << kSharers) - 1, kNormalEviction, destination,
                                             column, row);
    }
  }
};

// A position in a ring of buffers. The parity tells one lap from the next.
struct Cursor {
  int slots;
  int slot = 0;
  int parity = 0;

  // By at most one lap.
  ENCFUSE_DEVICE void step(int steps) {
    if ((slot += steps) >= slots) slot -= slots, parity ^= 1;
  }

  ENCFUSE_DEVICE void advance() {
    if (++slot == slots) slot = 0, parity ^= 1;
  }

  ENCFUSE_DEVICE void advance(int steps) {
    slot += steps;
    parity ^= slot / slots % 2;
    slot %= slots;
  }
};

// The two barriers of one buffer.
class Handoff {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  uint64_t full, empty;

  static ENCFUSE_DEVICE void wait(const uint64_t* barrier, int parity) {
#ifdef ENCFUSE_BOUNDED_WAITS
    if (Barrier::try_wait(barrier, parity)) return;
    for (const long long start = clock64(); !Barrier::try_wait(barrier, parity);) {
      if (clock64() - start > 4'000'000'000) __trap();
    }
#else
    Barrier::wait(barrier, parity);
#endif
  }

 public:
  ENCFUSE_DEVICE void init(int loaders, int reading_warps) {
    Barrier::init(&full, loaders);
    Barrier::init(&empty, reading_warps);
  }

  ENCFUSE_DEVICE void wait_until_empty(const Cursor& cursor) const { wait(&empty, cursor.parity ^ 1); }
  ENCFUSE_DEVICE void wait_until_full(const Cursor& cursor) const { wait(&full, cursor.parity); }

  // Does not block, so it can be asked a stage ahead and its latency hidden.
  ENCFUSE_DEVICE bool is_full(const Cursor& cursor) const {
    return Barrier::test_wait(&full, cursor.parity, true);
  }

  // A loader either announces the bytes that its tensor-map loads will bring, or that its own stores are
  // done.
  ENCFUSE_DEVICE void expect(int bytes) { Barrier::arrive_and_expect_tx(&full, bytes); }
  ENCFUSE_DEVICE void publish() { Barrier::arrive(&full); }
  ENCFUSE_DEVICE uint64_t* arrival() { return &full; }

  // Called by a whole warp. With multicast, every block of the cluster writes the buffer and must be told.
  template <int kClusterSize = 1>
  ENCFUSE_DEVICE void release() {
    if constexpr (kClusterSize == 1) {
      if (lane_index() == 0) Barrier::arrive(&empty);
    } else {
      Barrier::arrive(&empty, lane_index(), lane_index() < kClusterSize);
    }
  }
};

// Two warpgroups that issue their products in turn. Left alone, they share the tensor cores evenly, so they
// finish together, and then leave them idle together. For each tile, the one that goes second first passes.
// A turn that nobody will take is never passed, so no barrier is left half full.
template <bool kIsUsed>
struct Turns {
  static constexpr int kFirstBarrier = 4, kThreads = 2 * 4 * kWarpSize;

  static ENCFUSE_DEVICE void take(int warpgroup) {
    if constexpr (kIsUsed) cutlass::arch::NamedBarrier::sync(kThreads, kFirstBarrier + warpgroup);
  }

  static ENCFUSE_DEVICE void pass(int warpgroup, bool is_wanted) {
    if (kIsUsed && is_wanted) cutlass::arch::NamedBarrier::arrive(kThreads, kFirstBarrier + 1 - warpgroup);
  }
};

constexpr int kMaxStages = 16;

// Runs `initialise` on one thread, and makes its barriers visible to the block, the cluster and the copy
// engine. Spread over lanes or in a run-time loop, each barrier would pay for a fence of its own.
template <int kClusterSize = 1, class Initialise>
ENCFUSE_DEVICE void set_up_barriers(Initialise initialise) {
  if (warp_index() == 0 && cute::elect_one_sync()) initialise();
  cutlass::arch::fence_barrier_init();
  if constexpr (kClusterSize == 1) {
    __syncthreads();
  } else {
    cute::cluster_sync();
  }
}

// Orders this thread's shared-memory accesses before those of the copy engine and the tensor cores.
ENCFUSE_DEVICE void fence_async_proxy() { cutlass::arch::fence_view_async_shared(); }

// Computing warpgroups come first in a block and the loading warp last. Registers move only between whole
// warpgroups, so a block that needs the loader's registers pads it to a warpgroup.
template <int kWarpgroups, int kBlocksPerSm>
struct Roles {
  static constexpr int kComputeWarps = 4 * kWarpgroups;
  static constexpr bool kMovesRegisters = kBlocksPerSm == 1 && kWarpgroups > 1;
  static constexpr int kThreads = (kComputeWarps + (kMovesRegisters ? 4 : 1)) * kWarpSize;
  static constexpr int kLoaderRegisters = kWarpgroups == 2 ? 40 : 32;
  // Each quarter of a multiprocessor has 512 registers a lane to share out among its warps.
  static constexpr int kRegistersAtLaunch = 512 / ceil_div(kThreads / kWarpSize * kBlocksPerSm, 4) / 8 * 8;
  static constexpr int kComputeRegisters =
      kMovesRegisters ? (kRegistersAtLaunch * (kWarpgroups + 1) - kLoaderRegisters) / kWarpgroups / 8 * 8
                      : kRegistersAtLaunch;

  static constexpr int kSpareWarps = kThreads / kWarpSize - kComputeWarps - 1;

  template <class Load, class Compute, class Spare = Unchanged>
  static ENCFUSE_DEVICE void run(Load load, Compute compute, Spare spare = {}) {
    const int warp = warp_index();
    if (warp >= kComputeWarps) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      if (warp == kComputeWarps) {
        load();
      } else if constexpr (kSpareWarps > 0) {
        spare(warp - kComputeWarps - 1);
      }
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kComputeRegisters>();
      compute(warp);
    }
  }
};

}  // namespace encfuse
