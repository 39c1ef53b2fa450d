// The threads that hold one row between them, in kernels that make one pass over whole rows.
#pragma once

#include "element.cuh"

namespace encfuse {

template <int kRowThreads>
struct RowThreads {
  static constexpr int kThreads = kRowThreads < 128 ? 128 : kRowThreads;  // of a block
  static constexpr int kRowWarps = ceil_div(kRowThreads, kWarpSize);

  // Last rows first: a matrix product leaves its last rows in L2, and the next one starts at the first.
  static ENCFUSE_DEVICE int64_t first_of_block(unsigned end_block) {
    return (end_block - 1 - blockIdx.x) * int64_t{kThreads / kRowThreads};
  }
  static ENCFUSE_DEVICE int64_t index(unsigned end_block) {
    return first_of_block(end_block) + threadIdx.x / kRowThreads;
  }

  // Each of a kernel's reductions has a `kRound` of its own, and so its own array: one barrier suffices.
  template <int kRound, class Combine>
  static ENCFUSE_DEVICE float reduce(float value, Combine combine) {
    value = reduce_lanes<least(kRowThreads, kWarpSize)>(value, combine);
    if constexpr (kRowWarps > 1) {
      __shared__ float of_warps[kThreads / kWarpSize];
      const int warp = threadIdx.x / kWarpSize, first = warp / kRowWarps * kRowWarps;
      if (lane_index() == 0) of_warps[warp] = value;
      __syncthreads();
      value = of_warps[first];
#pragma unroll
      for (int i = 1; i < kRowWarps; ++i) value = combine(value, of_warps[first + i]);
    }
    return value;
  }
};

}  // namespace encfuse
