// One pass over whole rows: fetch them from a source, optionally keep them, and optionally normalise them.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

constexpr int kMaxSplits = 4;

struct LayerNormParams {
  const void* input;
  const void* residual;  // may be null; a source of splits adds it before the norm, the others after
  void* kept;            // receives the rows as fetched; may be null
  const void* weight;    // may be null
  const void* bias;      // may be null
  void* output;          // null where no norm is wanted
  int64_t input_stride;
  int rows, width, splits, image_height, image_width;
  Divisor merged_height, merged_width;
  float epsilon;
};

// Rows of T, `input_stride` apart.
struct PlainRows {
  static constexpr bool kAddsResidual = false;

  template <class T>
  static ENCFUSE_DEVICE Vector<T> fetch(const LayerNormParams& p, int64_t row, int column) {
    return Vector<T>::load(static_cast<const T*>(p.input) + row * p.input_stride + column);
  }
};

// The fp32 partial sums of a split matrix product, added in a fixed order so that the bits are too.
struct Splits {
  static constexpr bool kAddsResidual = true;

  template <class T>
  static ENCFUSE_DEVICE Vector<T> fetch(const LayerNormParams& p, int64_t row, int column) {
    const int64_t at = row * p.width + column;
    Vector<f32> parts[kMaxSplits] = {};
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      const float* part = static_cast<const float*>(p.input) + split * p.input_stride + at;
      if (split < p.splits) parts[split] = Vector<f32>::load(part);
    }
    const auto residual = Vector<T>::load_or(p.residual, at, 0.0f);
#pragma unroll
    for (int split = 1; split < kMaxSplits; ++split) parts[0] = parts[0] + parts[split];
    return Vector<T>::of([&](int i) { return parts[0][i] + residual[i]; });
  }
};

// An image's tokens, two by two, side by side: down first, then across. Past an odd edge they are zeros.
struct MergedPatches {
  static constexpr bool kAddsResidual = false;

  template <class T>
  static ENCFUSE_DEVICE Vector<T> fetch(const LayerNormParams& p, int64_t row, int column) {
    const int channels = p.width / 4;
    const int across = column >= 2 * channels, down = column - across * 2 * channels >= channels;
    int image = row;
    const int x = 2 * p.merged_width.peel(image) + across, y = 2 * p.merged_height.peel(image) + down;
    if (x >= p.image_width || y >= p.image_height) return {};
    const int64_t token = (int64_t{image} * p.image_height + y) * p.image_width + x;
    return PlainRows::fetch<T>(p, token, column - (2 * across + down) * channels);
  }
};

// `kRowThreads` threads hold a row in registers, `kVectors` vectors each.
template <class T, int kRowThreads, int kVectors, class Source>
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

    let_successor_start();
    if (row == p.rows - 1) {
      for_each_vector([&](int, int column) {
        if (p.weight) prefetch(static_cast<const T*>(p.weight) + column);
        if (p.bias) prefetch(static_cast<const T*>(p.bias) + column);
      });
    }
    const float per_element = 1.0f / p.width;
    wait_for_predecessor();

    Vector<T> values[kVectors] = {}, weights[kVectors] = {}, biases[kVectors] = {};
    for_each_vector([&](int i, int column) {
      weights[i] = Vector<T>::load_or(p.weight, column, 1.0f),
      biases[i] = Vector<T>::load_or(p.bias, column, 0.0f);
      values[i] = Source::template fetch<T>(p, row, column);
    });
    if (p.kept)
      for_each_vector(
          [&](int i, int column) { values[i].store(static_cast<T*>(p.kept) + row * p.width + column); });
    if (!p.output) return;

    // Two passes: the variance of a row whose mean dwarfs its spread would cancel in one.
    float total = 0.0f, squares = 0.0f;
    for_each_vector([&](int i, int) { total += values[i].sum(); });
    const float mean = row_sum<0>(total) * per_element;
    for_each_vector([&](int i, int) { squares += values[i].squares_about(mean); });
    const float scale = rsqrtf(row_sum<1>(squares) * per_element + p.epsilon);
    for_each_vector(
        [&](int i, int) { values[i] = values[i].normalised(mean, scale, weights[i], biases[i]); });
    if (!Source::kAddsResidual && p.residual) {
      for_each_vector([&](int i, int column) {
        values[i] = values[i] + Vector<T>::load(static_cast<const T*>(p.residual) + row * p.width + column);
      });
    }
    for_each_vector(
        [&](int i, int column) { values[i].store(static_cast<T*>(p.output) + row * p.width + column); });
  }
};

}  // namespace encfuse
