// One pass over whole rows: fetch them from a source, optionally keep them, and optionally normalise them.
#pragma once

#include "bounds.cuh"
#include "dependent_launch.cuh"
#include "fp8.cuh"
#include "row_threads.cuh"

namespace encfuse {

constexpr int kMaxCopies = 3, kMaxWeights = 3;

struct LayerNormParams {
  const void* input;
  const void* residual;  // may be null; a source of splits adds it before the norm, the others after
  void* kept;            // receives the rows as fetched; may be null
  void* output;          // null where no norm is wanted
  RowNorm norm;
  int64_t input_stride;
  int rows, splits, image_height, image_width;
  Divisor merged_height, merged_width;
  int centred;  // a layer norm, and not an RMS norm
  // For a sandwich: `output` is normed again if `has_next_norm`, and the result is stored once for each
  // bounds.
  RowNorm next_norm;
  int has_next_norm;
  BoundsAddresses input_bounds, copy_bounds[kMaxCopies];
  void* copies[kMaxCopies];  // each may be null
  float* scales;             // this and the next are for `ToFp8`
  int has_norm;
  const void* weights[kMaxWeights];  // this and the next three are for `WeightsToFp8`
  int64_t weight_strides[kMaxWeights];
  Divisor weight_rows;
  int weights_are_ready;  // no kernel still in flight writes them
  const int* live_rows;   // for `Counted`
  const void* gain;       // for `Splits`, which it multiplies; may be null
};

// Rows of T, `input_stride` apart.
struct PlainRows {
  static constexpr bool kAddsResidual = false;

  template <class T, int kWidth>
  static ENCFUSE_DEVICE Vector<T> fetch(const LayerNormParams& p, int64_t row, int column) {
    return Vector<T>::load(static_cast<const T*>(p.input) + row * p.input_stride + column);
  }
};

// Plain rows that are clipped first, and go on to a second norm and clipped copies.
struct Sandwich : PlainRows {};

// Plain rows that end as E4M3 and a scale. `Output` is what the norm, if there is one, is rounded to first.
struct ToFp8 : PlainRows {};

// The same for the weights of one product, one below the other.
struct WeightsToFp8 : ToFp8 {
  template <class T, int kWidth>
  static ENCFUSE_DEVICE Vector<T> fetch(const LayerNormParams& p, int64_t row, int column) {
    int weight = row;
    const int own_row = p.weight_rows.peel(weight);
    return Vector<T>::load(static_cast<const T*>(p.weights[weight]) + own_row * p.weight_strides[weight] +
                           column);
  }
};

// The fp32 partial sums of a split matrix product, added in a fixed order so that the bits are too.
struct Splits {
  static constexpr bool kAddsResidual = true;

  template <class T, int kWidth>
  static ENCFUSE_DEVICE Vector<T> fetch(const LayerNormParams& p, int64_t row, int column) {
    constexpr int kMaxSplits = sizeof(T) == 4 ? 6 : 4;
    const int64_t at = row * kWidth + column;
    Vector<f32> parts[kMaxSplits] = {};
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      const float* part = static_cast<const float*>(p.input) + split * p.input_stride + at;
      if (split < p.splits) parts[split] = Vector<f32>::load(part);
    }
    const auto residual = Vector<T>::load_or(p.residual, at, 0.0f),
               gain = Vector<T>::load_or(p.gain, column, 1.0f);
#pragma unroll
    for (int split = 1; split < kMaxSplits; ++split) parts[0] = parts[0] + parts[split];
    return Vector<T>::of([&](int i) { return fmaf(parts[0][i], gain[i], residual[i]); });
  }
};

// An image's tokens, two by two, side by side: down first, then across. Past an odd edge they are zeros.
struct MergedPatches {
  static constexpr bool kAddsResidual = false;

  template <class T, int kWidth>
  static ENCFUSE_DEVICE Vector<T> fetch(const LayerNormParams& p, int64_t row, int column) {
    const int channels = kWidth / 4;
    const int across = column >= 2 * channels, down = column - across * 2 * channels >= channels;
    int image = row;
    const int x = 2 * p.merged_width.peel(image) + across, y = 2 * p.merged_height.peel(image) + down;
    if (x >= p.image_width || y >= p.image_height) return {};
    const int64_t token = (int64_t{image} * p.image_height + y) * p.image_width + x;
    return PlainRows::fetch<T, kWidth>(p, token, column - (2 * across + down) * channels);
  }
};

// `kRowThreads` threads hold a row in registers, `kVectors` vectors each. Under autocast the three types
// differ.
template <class T, class Weight, class Output, int kWidth, int kRowThreads, class Source>
struct LayerNorm {
  using Params = LayerNormParams;
  using Row = RowThreads<kRowThreads>;
  static constexpr int kVectors = ceil_div(kWidth, 8 * kRowThreads);
  // Left alone, ptxas takes so many registers that too few rows are in flight.
  static constexpr int kRegisters =
      16 + kVectors * (4 + 2 * sizeof(T) + 4 * sizeof(Weight) + 32 * Source::kAddsResidual);
  static constexpr int kThreads = Row::kThreads,
                       kBlocksPerSm = least(1024 / kThreads, 65536 / kThreads / least(kRegisters, 256));
  static constexpr bool kIsSandwich = std::is_same_v<Source, Sandwich>,
                        kIsWeights = std::is_same_v<Source, WeightsToFp8>;

  template <int kRound>
  static ENCFUSE_DEVICE float row_sum(float value) {
    return Row::template reduce<kRound>(value, [](float a, float b) { return a + b; });
  }

  template <class ForEachVector>
  static ENCFUSE_DEVICE void quantise(const Params& p, int64_t row, bool exists,
                                      const Vector<Output> (&vectors)[kVectors],
                                      ForEachVector for_each_vector) {
    float ceiling = 0.0f;
#pragma unroll
    for (int i = 0; i < kVectors * 8; ++i) ceiling = fmaxf(ceiling, fabsf(vectors[i / 8][i % 8]));
    const Scale scale(Row::template reduce<2>(ceiling, [](float a, float b) { return fmaxf(a, b); }));
    wait_for_predecessor();
    if (!exists) return;
    for_each_vector([&](int i, int column) {
      auto at = [&](int k) { return vectors[i][k] * scale.reciprocal; };
      auto word = [&](int k) { return pack_e4m3(at(k), at(k + 1), at(k + 2), at(k + 3)); };
      *reinterpret_cast<uint2*>(static_cast<e4m3*>(p.output) + row * kWidth + column) = {word(0), word(4)};
      if (column == 0) p.scales[row] = scale.value;
    });
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    // This kernel is bound by its instructions, and a branch around each vector would add half to them. So
    // threads past the last row repeat it, up to their stores.
    const bool exists = Row::index(gridDim.x) < p.rows;
    const int64_t row = exists ? Row::index(gridDim.x) : p.rows - 1;
    auto for_each_vector = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int column = (i * kRowThreads + threadIdx.x % kRowThreads) * 8;
        if (8 * (i + 1) * kRowThreads <= kWidth || column < kWidth) visit(i, column);
      }
    };

    let_successor_start();
    if (row == p.rows - 1) {
      for_each_vector([&](int, int column) {
        if (p.norm.weight) prefetch(static_cast<const T*>(p.norm.weight) + column);
        if (p.norm.bias) prefetch(static_cast<const T*>(p.norm.bias) + column);
      });
    }
    if (!kIsWeights || !p.weights_are_ready) wait_for_predecessor();

    Vector<T> values[kVectors] = {};
    Vector<Weight> weights[kVectors] = {}, biases[kVectors] = {};
    Vector<Output> results[kVectors] = {}, addends[kVectors] = {};
    auto load_or = [&](Vector<Weight>(&vectors)[kVectors], const void* weight, float absent) {
      if (weight) {
        for_each_vector([&](int i, int column) {
          vectors[i] = Vector<Weight>::load(static_cast<const Weight*>(weight) + column);
        });
      } else {
        for_each_vector([&](int i, int) { vectors[i] = Vector<Weight>::of([&](int) { return absent; }); });
      }
    };
    auto load_norm = [&](const RowNorm& norm) {
      load_or(weights, norm.weight, 1.0f);
      if constexpr (!kIsSandwich) load_or(biases, norm.bias, 0.0f);
    };
    // Two passes: the variance of a row whose mean dwarfs its spread would cancel in one.
    auto normalise = [&]<int kRound>(const auto& values, const RowNorm& norm) {
      float mean = 0.0f, squares = 0.0f;
      if (!kIsSandwich && p.centred) {
        for_each_vector([&](int i, int) { mean += values[i].sum(); });
        mean = row_sum<2 * kRound>(mean) * (1.0f / kWidth);
      }
      for_each_vector([&](int i, int) { squares += values[i].squares_about(mean); });
      const float scale = rsqrtf(row_sum<2 * kRound + 1>(squares) * (1.0f / kWidth) + norm.epsilon);
      for_each_vector([&](int i, int) {
        results[i] = values[i].template normalised<Output>(mean, scale, weights[i], biases[i]);
      });
    };
    auto load_addends = [&] {
      for_each_vector([&](int i, int column) {
        addends[i] = Vector<Output>::load(static_cast<const Output*>(p.residual) + row * kWidth + column);
      });
    };
    auto store = [&]<class Element>(const Vector<Element>(&vectors)[kVectors], void* rows, auto transform) {
      if (!rows || !exists) return;
      for_each_vector([&](int i, int column) {
        transform(vectors[i]).store(static_cast<Element*>(rows) + row * kWidth + column);
      });
    };
    auto as_is = [](const auto& vector) { return vector; };

    for_each_vector(
        [&](int i, int column) { values[i] = Source::template fetch<T, kWidth>(p, row, column); });
    load_norm(p.norm);
    if constexpr (std::is_base_of_v<ToFp8, Source>) {
      if (!kIsWeights && p.has_norm) {
        normalise.template operator()<0>(values, p.norm);
      } else {
        for_each_vector([&](int i, int) { results[i] = values[i].template to<Output>(); });
      }
      return quantise(p, row, exists, results, for_each_vector);
    } else if constexpr (kIsSandwich) {
      if (p.residual) load_addends();  // early, since it is nearly always there
      const Bounds<T> clip(p.input_bounds);
      for_each_vector([&](int i, int) { values[i] = clip(values[i]); });
    } else {
      store(values, p.kept, as_is);
      if (!p.output) return;
    }
    normalise.template operator()<0>(values, p.norm);
    if (!Source::kAddsResidual && p.residual) {
      if constexpr (!kIsSandwich) load_addends();
      for_each_vector([&](int i, int) { results[i] = results[i] + addends[i]; });
    }
    store(results, p.output, as_is);

    if constexpr (kIsSandwich) {
      const Bounds<Output> clips[] = {p.copy_bounds[0], p.copy_bounds[1], p.copy_bounds[2]};
      if (p.has_next_norm) {
        load_norm(p.next_norm);
        normalise.template operator()<1>(results, p.next_norm);
      }
#pragma unroll
      for (int copy = 0; copy < kMaxCopies; ++copy) store(results, p.copies[copy], clips[copy]);
    }
  }
};

// The same kernel, without the blocks whose rows all lie past `*live_rows`.
template <class Rows>
struct Counted : Rows {
  static ENCFUSE_DEVICE void run(const LayerNormParams& p) {
    let_successor_start();
    wait_for_predecessor();
    if (Rows::Row::first_of_block(gridDim.x) < *p.live_rows) Rows::run(p);
  }
};

}  // namespace encfuse
