// x * sigmoid(1.702 * x), element by element.
#pragma once

#include "activation.cuh"
#include "dependent_launch.cuh"

namespace encfuse {

struct QuickGeluParams {
  const void* input;
  void* output;
  int64_t size;
};

template <class T>
struct QuickGelu {
  using Params = QuickGeluParams;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;

  static ENCFUSE_DEVICE void run(const Params& p) {
    const T* input = static_cast<const T*>(p.input);
    T* output = static_cast<T*>(p.output);
    const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 8;
    let_successor_start();
    wait_for_predecessor();
    if (first + 8 <= p.size) {
      const auto x = Vector<T>::load(input + first);
      Vector<T>::of([&](int i) { return activate<Activation::quick_gelu, T>(x[i]); }).store(output + first);
    } else {
      for (int64_t i = first; i < p.size; ++i)
        output[i] = T(activate<Activation::quick_gelu, T>(float(input[i])));
    }
  }
};

}  // namespace encfuse
