// One pass over whole rows: optionally add up a split matrix product and its residual, optionally normalise.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

constexpr int kMaxSplits = 8;

struct LayerNormParams {
  const void* input;     // [rows, width] of T with `input_stride`, or [splits, rows, width] of fp32
  const void* residual;  // added to the splits; may be null
  void* sum;             // receives splits + residual; may be null
  const void* weight;    // may be null
  const void* bias;      // may be null
  void* output;          // null where only the sum is wanted
  int64_t input_stride;
  int rows, width, splits;
  float epsilon;
};

// `kRowThreads` threads hold a row in registers, `kVectors` vectors each.
template <class T, int kRowThreads, int kVectors, bool kAddsSplits>
struct LayerNorm {
  using Params = LayerNormParams;
  static constexpr int kThreads = kRowThreads < 128 ? 128 : kRowThreads, kBlocksPerSm = 1;
  static constexpr int kRowWarps = ceil_div(kRowThreads, kWarpSize);

  template <int kRound>
  static ENCFUSE_DEVICE float row_sum(float value) {
    value = lanes_sum<least(kRowThreads, kWarpSize)>(value);
    if constexpr (kRowWarps > 1) {
      __shared__ float warp_sums[kThreads / kWarpSize];  // one array for each round, so one barrier suffices
      const int warp = threadIdx.x / kWarpSize;
      if (lane_index() == 0) warp_sums[warp] = value;
      __syncthreads();
      value = 0.0f;
#pragma unroll
      for (int i = 0; i < kRowWarps; ++i) value += warp_sums[warp / kRowWarps * kRowWarps + i];
    }
    return value;
  }

  // The order of addition is fixed, so the same input gives the same bits.
  static ENCFUSE_DEVICE Vector<T> add_splits(const Params& p, int64_t at) {
    Vector<f32> parts[kMaxSplits] = {};
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      const float* part = static_cast<const float*>(p.input) + int64_t{split} * p.rows * p.width + at;
      if (split < p.splits) parts[split] = Vector<f32>::load(part);
    }
    const auto residual = p.residual ? Vector<T>::load(static_cast<const T*>(p.residual) + at) : Vector<T>{};
#pragma unroll
    for (int split = 1; split < kMaxSplits; ++split) parts[0] = parts[0] + parts[split];
    const auto sum = Vector<T>::of([&](int i) { return parts[0][i] + residual[i]; });
    if (p.sum) sum.store(static_cast<T*>(p.sum) + at);
    return sum;
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    // Last rows first: a matrix product leaves its last rows in L2, and the next one starts at the first.
    const int64_t row =
        (gridDim.x - 1 - blockIdx.x) * int64_t{kThreads / kRowThreads} + threadIdx.x / kRowThreads;
    auto for_each_vector = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int column = (i * kRowThreads + threadIdx.x % kRowThreads) * 8;
        if (row < p.rows && column < p.width) visit(i, column);
      }
    };
    const T* weight = static_cast<const T*>(p.weight);
    const T* bias = static_cast<const T*>(p.bias);

    let_successor_start();
    if (row == p.rows - 1) {
      for_each_vector([&](int, int column) {
        if (weight) prefetch(weight + column);
        if (bias) prefetch(bias + column);
      });
    }
    wait_for_predecessor();

    Vector<T> values[kVectors] = {}, weights[kVectors] = {}, biases[kVectors] = {};
    for_each_vector([&](int i, int column) {
      weights[i] = weight ? Vector<T>::load(weight + column) : Vector<T>::of([](int) { return 1.0f; });
      if (bias) biases[i] = Vector<T>::load(bias + column);
      if constexpr (kAddsSplits) {
        values[i] = add_splits(p, row * p.width + column);
      } else {
        values[i] = Vector<T>::load(static_cast<const T*>(p.input) + row * p.input_stride + column);
      }
    });
    if (!p.output) return;

    // Two passes: the variance of a row whose mean dwarfs its spread would cancel in one.
    const float per_element = 1.0f / p.width;
    float total = 0.0f, squares = 0.0f;
    for_each_vector([&](int i, int) {
#pragma unroll
      for (int j = 0; j < 8; ++j) total += values[i][j];
    });
    const float mean = row_sum<0>(total) * per_element;
    for_each_vector([&](int i, int) {
#pragma unroll
      for (int j = 0; j < 8; ++j) squares = fmaf(values[i][j] - mean, values[i][j] - mean, squares);
    });
    const float scale = rsqrtf(row_sum<1>(squares) * per_element + p.epsilon);
    for_each_vector([&](int i, int column) {
      Vector<T>::of([&](int j) {
        return fmaf((values[i][j] - mean) * scale, weights[i][j], biases[i][j]);
      }).store(static_cast<T*>(p.output) + row * p.width + column);
    });
  }
};

}  // namespace encfuse
