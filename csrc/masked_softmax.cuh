// softmax(scale * scores + mask) over the last dimension, a warp to a row.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

struct MaskedSoftmaxParams {
  const void* scores;  // [rows, length]
  const void* mask;    // [batch, head, query, length] by its strides; may be null
  void* output;
  int64_t mask_strides[4];
  int rows, heads, queries, length;
  float scale;
};

template <class T, class Mask>
struct MaskedSoftmax {
  using Params = MaskedSoftmaxParams;
  static constexpr int kThreads = 128, kBlocksPerSm = 1;
  static constexpr int kHeld = 10;  // a lane keeps this many scores in registers and reads the rest again

  static ENCFUSE_DEVICE void run(const Params& p) {
    const unsigned row = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
    let_successor_start();
    wait_for_predecessor();
    if (row >= p.rows) return;
    const T* scores = static_cast<const T*>(p.scores) + int64_t{row} * p.length;
    T* output = static_cast<T*>(p.output) + int64_t{row} * p.length;
    const Mask* mask = static_cast<const Mask*>(p.mask) + row / p.queries / p.heads * p.mask_strides[0] +
                       row / p.queries % p.heads * p.mask_strides[1] + row % p.queries * p.mask_strides[2];
    // Rounded where PyTorch rounds, so that a mask near the lowest value of T swallows the score alike.
    auto logit = [&](int at) {
      const float scaled = float(T(__fmul_rn(float(scores[at]), p.scale)));
      return p.mask ? float(Mask(scaled + float(mask[at * p.mask_strides[3]]))) : scaled;
    };
    auto for_each_unheld = [&](auto visit) {
      for (int at = kHeld * kWarpSize + lane_index(); at < p.length; at += kWarpSize) visit(at);
    };

    float held[kHeld], maximum = -INFINITY, sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int at = i * kWarpSize + lane_index();
      held[i] = at < p.length ? logit(at) : -INFINITY;
    }
    for (float value : held) maximum = fmaxf(maximum, value);
    for_each_unheld([&](int at) { maximum = fmaxf(maximum, logit(at)); });
    maximum = lanes_max<kWarpSize>(maximum);

    auto weight = [&](float value) {
      return sizeof(T) == 4 ? expf(value - maximum) : __expf(value - maximum);
    };
#pragma unroll
    for (float& value : held) sum += value = weight(value);
    for_each_unheld([&](int at) { sum += weight(logit(at)); });
    const float factor = 1.0f / lanes_sum<kWarpSize>(sum);

#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int at = i * kWarpSize + lane_index();
      if (at < p.length) output[at] = T(held[i] * factor);
    }
    for_each_unheld([&](int at) { output[at] = T(weight(logit(at)) * factor); });
  }
};

}  // namespace encfuse
