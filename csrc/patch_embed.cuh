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
  int rows, tokens, patches_across, width;
  int aligned;  // eight neighbouring pixels of a patch are one vector
};

template <class Pixel, class T, int kChannels, int kPatchHeight, int kPatchWidth>
struct GatherPatches {
  using Params = GatherPatchesParams;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
  static constexpr int kDepth = kChannels * kPatchHeight * kPatchWidth;
  static constexpr int kVectors =
      ceil_div(kDepth, 8);  // rows are padded with zeros to a multiple of 16 bytes

  static ENCFUSE_DEVICE Vector<T> gather(const Params& p, unsigned row, int first) {
    const int patch = int(row % p.tokens) - (p.class_token != nullptr);
    if (patch < 0) return {};
    const Pixel* corner = static_cast<const Pixel*>(p.pixels) + row / p.tokens * p.strides[0] +
                          patch / p.patches_across * kPatchHeight * p.strides[2] +
                          patch % p.patches_across * kPatchWidth * p.strides[3];
    auto pixel = [&](unsigned k) {
      return corner + k / (kPatchHeight * kPatchWidth) * p.strides[1] +
             k / kPatchWidth % kPatchHeight * p.strides[2] + k % kPatchWidth * p.strides[3];
    };
    if (kPatchWidth % 8 == 0 && p.aligned) {
      const auto pixels = Vector<Pixel>::load(pixel(first));
      return Vector<T>::of([&](int i) { return pixels[i]; });
    }
    return Vector<T>::of([&](int i) { return first + i < kDepth ? float(*pixel(first + i)) : 0.0f; });
  }

  static ENCFUSE_DEVICE Vector<T> addend(const Params& p, unsigned row, int column) {
    auto optional = [](const void* base, int64_t at) {
      return base ? Vector<T>::load(static_cast<const T*>(base) + at) : Vector<T>{};
    };
    const int token = row % p.tokens;
    return optional(p.class_token && token == 0 ? p.class_token : p.bias, column) +
           optional(p.positions, int64_t{token} * p.width + column);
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
