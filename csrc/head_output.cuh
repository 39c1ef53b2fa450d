// How a warp's rows of one head leave attention, for a tensor in which a token's heads are adjacent.
#pragma once

#include "staging.cuh"

namespace encfuse {

// What a query that may see no key returns.
enum class EmptyRows : int { zero, mean, nan };

// A row's result is the sum of its weighted values, times `factor`.
struct RowTotal {
  bool averages;  // the caller must give every value a weight of 1
  float factor;

  ENCFUSE_DEVICE RowTotal(float total, EmptyRows empty_rows, int keys)
      : averages(total == 0.0f && empty_rows == EmptyRows::mean),
        factor(__fdividef(1.0f, averages ? keys : total)) {
    if (total == 0.0f && empty_rows == EmptyRows::zero) factor = 0.0f;
  }
};

// In E4M3, each row of the head gets a scale of its own, so no head waits for another.
template <class Output, int kHeadSize>
struct HeadOutput {
  void* values;
  float* scales;
  int64_t first_row;
  int rows, head, heads;

  // `finish` has the last word on each vector.
  template <int kChannels, class Finish = Unchanged>
  ENCFUSE_DEVICE void store(Accumulator<kChannels>& result, uint8_t* staging, Finish finish = {}) const {
    using Strip = Strips<Output, kChannels>;
    const int64_t first_head = first_row * heads + head;
    if constexpr (std::is_same_v<Output, e4m3>) fit_to_e4m3(result, scales + first_head, heads, rows);
    Output* destination = static_cast<Output*>(values) + first_head * kHeadSize;
#pragma unroll
    for (int strip = 0; strip < Strip::kCount; ++strip) {
      Packet<Output> vectors[Strip::kVectors];
      Strip::transpose(strip, staging, vectors, [&](int i) { return result[i]; });
#pragma unroll
      for (int i = 0; i < Strip::kVectors; ++i) {
        if (Strip::row(i) < rows && Strip::column(strip) < kHeadSize)
          finish(vectors[i]).store(destination + Strip::row(i) * (heads * kHeadSize) + Strip::column(strip));
      }
    }
  }
};

}  // namespace encfuse
