// fp32 as three TF32 products, cut where they are used: low x high, high x low and high x high, of two pieces
// of 11 bits. TF32 has fp32's exponent, so this holds over the whole range and nothing needs scaling.
//
// The tensor cores truncate as they accumulate. So a few steps at a time are summed from zero, small terms
// first, and then added to the real sums in fp32.
#pragma once

#include "accumulator.cuh"

namespace encfuse {

ENCFUSE_DEVICE uint32_t round_to_tf32(float x) {
  uint32_t rounded;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

struct Pieces {
  Fragment high, low;

  // If the high piece is kept finite, an infinity goes into the low one. There it meets only the other
  // operand's high piece, and keeps its sign. Otherwise it gives a NaN.
  template <bool kKeepsInfinities>
  static ENCFUSE_DEVICE Pieces of(const uint32_t (&words)[4]) {
    constexpr float kLargest = 0x1.ffcp127f;
    Pieces pieces;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = __uint_as_float(words[i]);
      float finite = x;
      if constexpr (kKeepsInfinities)
        asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(finite) : "f"(x), "f"(kLargest));
      pieces.high.words[i] = round_to_tf32(finite);
      pieces.low.words[i] = __float_as_uint(x - __uint_as_float(pieces.high.words[i]));
    }
    return pieces;
  }
};

}  // namespace encfuse
