// Which keys of a block a query may see. The end of the keys, causality and the key mask all become one word
// of bits for 32 columns.
#pragma once

#include "accumulator.cuh"

namespace encfuse {

// The lowest `count` bits, for any `count`.
ENCFUSE_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

template <int kKeys>
using KeyBits = uint32_t[ceil_div(kKeys, 32)];

// A block of a key mask, spread over a warp. Loading does not wait for the values.
template <class KeyMask, int kKeys>
struct KeyFlags {
  static constexpr int kWords = ceil_div(kKeys, 32);
  KeyMask flags[kWords];

  ENCFUSE_DEVICE void load(const KeyMask* mask, int64_t stride, int first_key, int keys) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int position = first_key + word * 32 + lane_index();
      flags[word] = position < min(keys, first_key + kKeys) ? mask[position * stride] : 0;
    }
  }

  ENCFUSE_DEVICE uint32_t bits(int word) const { return __ballot_sync(kAllLanes, flags[word] != 0); }
};

// Of the block's keys, a warp's row sees those that are `visible` and lie before `end(row)`.
template <int kKeys, class End>
ENCFUSE_DEVICE void hide_keys(Accumulator<kKeys>& scores, const KeyBits<kKeys>& visible, End end) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int count = end(scores.row(2 * half));
#pragma unroll
    for (int word = 0; word < ceil_div(kKeys, 32); ++word) {
      const uint32_t bits = (visible[word] & low_bits(count - 32 * word)) >> scores.column(0);
#pragma unroll
      for (int column = 0; column < least(32, kKeys - 32 * word); column += 8) {
        const int i = (32 * word + column) / 2 + 2 * half;
        if (!(bits & 1u << column)) scores[i] = -INFINITY;
        if (!(bits & 2u << column)) scores[i + 1] = -INFINITY;
      }
    }
  }
}

}  // namespace encfuse
