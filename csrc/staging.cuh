// An accumulator gives a lane two neighbouring columns. A pass through the warp's own 16 rows of a panel
// gives it 16 bytes, so that global memory sees whole cache lines.
#pragma once

#include "wgmma.cuh"

namespace encfuse {

constexpr int kStagingBytes = kWarpRows * kPanelRowBytes;

// A warp's rows, cut into strips of 128 bytes; of each strip a lane gets one vector in each of four rows.
template <class T, int kColumns>
struct Strips {
  static_assert(kColumns * sizeof(T) % 32 == 0, "a step moves 32 bytes of each row");
  static constexpr int kCount = ceil_div(kColumns, kPanelColumns<T>);
  static constexpr int kVectors = 4;

  static ENCFUSE_DEVICE int row(int vector) { return lane_index() / 8 + 4 * vector; }
  static ENCFUSE_DEVICE int column(int strip) {
    return strip * kPanelColumns<T> + lane_index() % 8 * kPacketSize<T>;
  }

  // In FP8, a word holds a lane's pairs from two runs of eight columns, so a vector's pairs are interleaved.
  template <class Element>
  static ENCFUSE_DEVICE Fragment fragment(Element element) {
    if constexpr (sizeof(T) == 2) {
      return Fragment::of<T>(element);
    } else {
      auto word = [&](int i) {
        return pack_e4m3(element(i), element(i + 1), element(i + 4), element(i + 5));
      };
      return {word(0), word(2), word(8), word(10)};
    }
  }

  static ENCFUSE_DEVICE Packet<T> in_order(const Packet<T>& staged) {
    if constexpr (sizeof(T) > 1) return staged;
    constexpr int kLowHalves = 0x5410, kHighHalves = 0x7632;
    const auto& [a, b, c, d] = staged.words;
    return {__byte_perm(a, b, kLowHalves), __byte_perm(c, d, kLowHalves), __byte_perm(a, b, kHighHalves),
            __byte_perm(c, d, kHighHalves)};
  }

  // Rounds `element(i)`, numbered as in an accumulator. Vectors past `kColumns` hold nothing of use.
  template <class Element>
  static ENCFUSE_DEVICE void transpose(int strip, uint8_t* staging, Packet<T> (&vectors)[kVectors],
                                       Element element) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      const int first = (strip * kPanelSteps + step) * kPacketSize<T>;
      if (first >= kColumns / 2) break;
      if constexpr (sizeof(T) <= 2) {
        const Fragment rounded = fragment([&](int i) { return element(first + i); });
        rounded.store_rows(staging + swizzled(lane % 16, 2 * step + lane / 16));
      } else {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          auto* destination = staging + swizzled(lane / 4 + 4 * i, 2 * step + lane % 4 / 2) + lane % 2 * 8;
          *reinterpret_cast<float2*>(destination) = {element(first + i), element(first + i + 1)};
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      vectors[i] = in_order(Packet<T>::load(staging + swizzled(row(i), lane % 8)));
    __syncwarp();
  }
};

}  // namespace encfuse
