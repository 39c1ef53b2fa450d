// softmax(scale * scores + mask) over the last dimension, `kLanes` lanes to a row.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

struct MaskedSoftmaxParams {
  const void* scores;  // [rows, length]
  const void* mask;    // [batch, head, query, length] by its strides; may be null
  void* output;
  int64_t mask_strides[4];
  Divisor heads, queries;
  int rows, length;
  float scale;
};

template <class T, class Mask, int kLanes>
struct MaskedSoftmax {
  using Params = MaskedSoftmaxParams;
  static constexpr int kThreads = 128, kBlocksPerSm = 1;
  static constexpr int kHeld = 10;  // a lane keeps this many scores in registers and reads the rest again

  static ENCFUSE_DEVICE void run(const Params& p) {
    // Lanes past the last row repeat it, so that whole warps reach the shuffles.
    const int lane = threadIdx.x % kLanes,
              row = min(blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes, p.rows - 1u);
    int batch = row;
    const int query = p.queries.peel(batch), head = p.heads.peel(batch);
    const T* scores = static_cast<const T*>(p.scores) + int64_t{row} * p.length;
    T* output = static_cast<T*>(p.output) + int64_t{row} * p.length;
    const Mask* mask = static_cast<const Mask*>(p.mask) + batch * p.mask_strides[0] +
                       head * p.mask_strides[1] + query * p.mask_strides[2];
    let_successor_start();
    wait_for_predecessor();
    // Rounded where PyTorch rounds, so that a mask near the lowest value of T swallows the score alike.
    auto logit = [&](int at) {
      const float scaled = float(T(__fmul_rn(float(scores[at]), p.scale)));
      return float(Mask(scaled + float(p.mask ? mask[at * p.mask_strides[3]] : Mask(0.0f))));
    };
    auto for_each_unheld = [&](auto visit) {
#pragma unroll 2
      for (int at = kHeld * kLanes + lane; at < p.length; at += kLanes) visit(at);
    };

    float held[kHeld], maximum = -INFINITY, sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      // Without a branch, all the loads are in flight together.
      const int at = i * kLanes + lane;
      held[i] = logit(min(at, p.length - 1));
      if (at >= p.length) held[i] = -INFINITY;
    }
    for (float value : held) maximum = fmaxf(maximum, value);
    for_each_unheld([&](int at) { maximum = fmaxf(maximum, logit(at)); });
    maximum = lanes_max<kLanes>(maximum);

    auto weight = [&](float value) {
      return sizeof(T) == 4 ? expf(value - maximum) : __expf(value - maximum);
    };
#pragma unroll
    for (float& value : held) sum += value = weight(value);
    for_each_unheld([&](int at) { sum += weight(logit(at)); });
    const float factor = 1.0f / lanes_sum<kLanes>(sum);

#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int at = i * kLanes + lane;
      if (at < p.length) output[at] = T(held[i] * factor);
    }
    for_each_unheld([&](int at) { output[at] = T(weight(logit(at)) * factor); });
  }
};

}  // namespace encfuse
