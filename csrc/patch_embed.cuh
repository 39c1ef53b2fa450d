// Lays out an image's patches as the rows of a matrix, and beside them what each row's product is added to.
#pragma once

#include "dependent_launch.cuh"

namespace encfuse {

struct GatherPatchesParams {
  const void* pixels;       // [batch, channel, y, x]
  void* patches;            // [batch, token, depth]; a class token's row is zeros
  const void* bias;         // [width]; may be null
  const void* class_token;  // [width]; may be null
  const void* positions;    // [token, width]; may be null
  void* addends;            // [batch, token, width]; may be null
  int64_t strides[4];
  int rows;
  Divisor tokens, patches_across;
  int image_height, image_width, width;
  int aligned;  // rows of pixels are whole vectors apart, and hold whole patches
};

template <class Pixel, class T, int kChannels, int kPatchHeight, int kPatchWidth>
struct GatherPatches {
  using Params = GatherPatchesParams;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
  static constexpr int kDepth = kChannels * kPatchHeight * kPatchWidth;
  static constexpr int kVectors =
      ceil_div(kDepth, 8);  // rows are padded with zeros to a multiple of 16 bytes

  static ENCFUSE_DEVICE Vector<T> gather(const Params& p, int row, int first) {
    int image = row, patch = p.tokens.peel(image) - (p.class_token != nullptr);
    if (patch < 0) return {};
    const int left = p.patches_across.peel(patch) * kPatchWidth, top = patch * kPatchHeight;
    auto pixel = [&](unsigned k) -> const Pixel* {
      const int y = top + k / kPatchWidth % kPatchHeight, x = left + k % kPatchWidth;
      if (k >= kDepth || y >= p.image_height || x >= p.image_width) return nullptr;
      return static_cast<const Pixel*>(p.pixels) + image * p.strides[0] +
             k / (kPatchHeight * kPatchWidth) * p.strides[1] + y * p.strides[2] + x * p.strides[3];
    };
    // As many pixels at a time as the patch's width allows.
    auto in_runs = [&]<int kRun>() {
      struct alignas(least(kRun * sizeof(Pixel), 16)) Run {
        Pixel pixels[kRun];
      } runs[8 / kRun];
#pragma unroll
      for (int i = 0; i < 8 / kRun; ++i) {
        const Pixel* start = pixel(first + i * kRun);
        runs[i] = start ? *reinterpret_cast<const Run*>(start) : Run{};
      }
      return Vector<T>::of([&](int i) { return float(runs[i / kRun].pixels[i % kRun]); });
    };
    const bool aligned = p.aligned && reinterpret_cast<uintptr_t>(p.pixels) % 16 == 0;
    return aligned ? in_runs.template operator()<least(kPatchWidth & -kPatchWidth, 8)>()
                   : in_runs.template operator()<1>();
  }

  static ENCFUSE_DEVICE Vector<T> addend(const Params& p, int row, int column) {
    const int token = p.tokens.peel(row);
    return Vector<T>::load_or(p.class_token && token == 0 ? p.class_token : p.bias, column, 0.0f) +
           Vector<T>::load_or(p.positions, int64_t{token} * p.width + column, 0.0f);
  }

  static ENCFUSE_DEVICE void run(const Params& p) {
    let_successor_start();
    wait_for_predecessor();
    const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
    if (index < uint64_t(p.rows) * kVectors) {
      gather(p, index / kVectors, index % kVectors * 8).store(static_cast<T*>(p.patches) + index * 8);
    }
    const int width_vectors = p.width / 8;
    if (p.addends && index < uint64_t(p.rows) * width_vectors) {
      addend(p, index / width_vectors, index % width_vectors * 8)
          .store(static_cast<T*>(p.addends) + index * 8);
    }
  }
};

}  // namespace encfuse
