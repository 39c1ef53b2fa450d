// Casts many tensors in one launch, such as a layer's weights under autocast.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

constexpr int kMaxCasts = 128;

struct CastParams {
  const void* sources[kMaxCasts];
  void* destinations[kMaxCasts];
  int64_t sizes[kMaxCasts];
  int first_blocks[kMaxCasts];  // ascending; past the last tensor, the size of the grid
};

template <class From, class To>
struct Cast {
  using Params = CastParams;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
  // Four fp32 elements at a time, so that a warp's load takes whole sectors.
  static constexpr int kLaps = 4, kLapSize = 4 * kThreads;
  using Four = Vector<From, 4>;

  static ENCFUSE_DEVICE void run(const Params& p) {
    int tensor = 0;
#pragma unroll
    for (int step = kMaxCasts / 2; step > 0; step /= 2) {
      if (p.first_blocks[tensor + step] <= blockIdx.x) tensor += step;
    }
    const int64_t first = int64_t{blockIdx.x - p.first_blocks[tensor]} * kLaps * kLapSize;
    const From* source = static_cast<const From*>(p.sources[tensor]);
    To* destination = static_cast<To*>(p.destinations[tensor]);
    let_successor_start();
    wait_for_predecessor();
    if (first + kLaps * kLapSize <= p.sizes[tensor]) {
      Four values[kLaps];
#pragma unroll
      for (int lap = 0; lap < kLaps; ++lap)
        values[lap] = Four::load(source + first + lap * kLapSize + 4 * threadIdx.x);
#pragma unroll
      for (int lap = 0; lap < kLaps; ++lap)
        values[lap].template to<To>().store(destination + first + lap * kLapSize + 4 * threadIdx.x);
    } else {
#pragma unroll 4
      for (int64_t i = first + threadIdx.x; i < p.sizes[tensor]; i += kThreads)
        destination[i] = To(float(source[i]));
    }
  }
};

}  // namespace encfuse
