// Activations on their own, for graphs in which no matrix product can take them.
#pragma once

#include "activation.cuh"
#include "dependent_launch.cuh"

namespace encfuse {

struct ElementwiseParams {
  const void* input;
  void* output;
  int64_t size;   // of the output
  int64_t width;  // of a row of the output, if gated
};

// activation(x); or, gated, value * activation(gate), where each row of the input is values and then gates.
template <class T, Activation kActivation, bool kGated>
struct Elementwise {
  using Params = ElementwiseParams;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;

  static constexpr int kSize = kPacketSize<T>;

  static ENCFUSE_DEVICE void run(const Params& p) {
    const T* input = static_cast<const T*>(p.input);
    T* output = static_cast<T*>(p.output);
    auto values = [&](int64_t at) { return input + at + (kGated ? at / p.width * p.width : 0); };
    auto result = [](float value, float gate) {
      return kGated ? value * activate<kActivation, T>(gate) : activate<kActivation, T>(value);
    };
    const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize,
                  to_gates = kGated ? p.width : 0;
    const T* start = values(first);
    let_successor_start();
    wait_for_predecessor();
    if (first + kSize <= p.size && to_gates % kSize == 0) {
      const auto value = Packet<T>::load(start), gate = Packet<T>::load(start + to_gates);
      Packet<T>::of([&](int i) { return result(value[i], gate[i]); }).store(output + first);
    } else {
#pragma unroll 1
      for (int64_t i = first; i < min(first + kSize, p.size); ++i)
        output[i] = T(result(*values(i), values(i)[to_gates]));
    }
  }
};

}  // namespace encfuse
