// An accumulator gives a lane two neighbouring columns. A pass through the warp's own 16 rows of a panel
// gives it eight, so that global memory sees whole cache lines.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "wgmma.cuh"

namespace encfuse {

constexpr int kStagingBytes = kWarpRows * kPanelRowBytes;

// A warp's rows, cut into strips of 64 columns; of each strip a lane gets one vector in each of four rows.
template <int kColumns>
struct Strips {
  static_assert(kColumns % 16 == 0, "stmatrix moves 16 columns at a time");
  static constexpr int kCount = ceil_div(kColumns, kPanelColumns);
  static constexpr int kVectors = 4;

  static ENCFUSE_DEVICE int row(int vector) { return lane_index() / 8 + 4 * vector; }
  static ENCFUSE_DEVICE int column(int strip) { return strip * kPanelColumns + lane_index() % 8 * 8; }

  // Rounds `element(i)`, numbered as in an accumulator. Vectors past `kColumns` hold nothing of use.
  template <class T, class Element>
  static ENCFUSE_DEVICE void transpose(int strip, uint8_t* staging, Vector<T> (&vectors)[kVectors],
                                       Element element) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kPanelColumns / 16; ++step) {
      const int first = (strip * kPanelColumns + step * 16) / 2;
      if (first >= kColumns / 2) break;
      const auto [words] = Fragment::of<T>([&](int i) { return element(first + i); });
      auto* destination = staging + swizzled(lane % 16, 2 * step + lane / 16);
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    *reinterpret_cast<cute::uint128_t*>(destination));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = Vector<T>::load(staging + swizzled(row(i), lane % 8));
    __syncwarp();
  }
};

}  // namespace encfuse
