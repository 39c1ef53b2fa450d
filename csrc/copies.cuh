// Brings a call's inputs to where its CUDA graph reads them, and the graph's outputs to the caller.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

struct CopiesParams {
  const void* sources[4];  // aligned or not
  void* destinations[4];
  int64_t bytes[4];
};

struct Copies {
  using Params = CopiesParams;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;

  static ENCFUSE_DEVICE void run(const Params& p) {
    let_successor_start();
    wait_for_predecessor();
    const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 16;
#pragma unroll
    for (int copy = 0; copy < 4; ++copy) {
      const auto* source = static_cast<const uint8_t*>(p.sources[copy]) + first;
      auto* destination = static_cast<uint8_t*>(p.destinations[copy]) + first;
      const int64_t remaining = p.bytes[copy] - first;
      if (remaining >= 16 && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
        Vector<f16>::load(source).store(destination);
      } else if (remaining > 0) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (i < remaining) destination[i] = __ldg(source + i);
        }
      }
    }
  }
};

}  // namespace encfuse
