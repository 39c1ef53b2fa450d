// Casts many tensors in one launch, such as all of a model's weights under autocast.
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

  static ENCFUSE_DEVICE void run(const Params& p) {
    int tensor = 0;
#pragma unroll
    for (int step = kMaxCasts / 2; step > 0; step /= 2) {
      if (p.first_blocks[tensor + step] <= blockIdx.x) tensor += step;
    }
    const int64_t first = (int64_t{blockIdx.x - p.first_blocks[tensor]} * kThreads + threadIdx.x) * 8;
    const From* source = static_cast<const From*>(p.sources[tensor]);
    To* destination = static_cast<To*>(p.destinations[tensor]);
    let_successor_start();
    wait_for_predecessor();
    if (first + 8 <= p.sizes[tensor]) {
      Vector<From>::load(source + first).template to<To>().store(destination + first);
    } else {
      for (int64_t i = first; i < p.sizes[tensor]; ++i) destination[i] = To(float(source[i]));
    }
  }
};

}  // namespace encfuse
