// The first node of a CUDA graph: brings a call's inputs to where the graph reads them.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

struct CopyInputsParams {
  const void* sources[4];  // aligned or not
  void* destinations[4];
  int64_t bytes[4];
};

struct CopyInputs {
  using Params = CopyInputsParams;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;

  static ENCFUSE_DEVICE void run(const Params& p) {
    let_successor_start();
    wait_for_predecessor();
    const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 16;
#pragma unroll
    for (int input = 0; input < 4; ++input) {
      const auto* source = static_cast<const uint8_t*>(p.sources[input]) + first;
      auto* destination = static_cast<uint8_t*>(p.destinations[input]) + first;
      const int64_t remaining = p.bytes[input] - first;
      if (remaining >= 16 && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
        Vector<f16>::load(source).store(destination);
      } else {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (i < remaining) destination[i] = __ldg(source + i);
        }
      }
    }
  }
};

}  // namespace encfuse
