// fp32 on the tensor cores. A number is cut into a high and a low piece of 11 bits each, and three TF32
// products stand for one: low x high, high x low and high x high. TF32 has the exponent of fp32, so this
// holds over the whole range with no scaling.
//
// The tensor cores truncate as they accumulate. So a few steps at a time are summed from zero, small terms
// first, and then added to the real sums in fp32.
#pragma once

#include "accumulator.cuh"

namespace encfuse {

template <class Operand>
constexpr bool kHasPieces = std::is_same_v<Operand, f32>;

ENCFUSE_DEVICE uint32_t round_to_tf32(float x) {
  uint32_t rounded;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// Four numbers, from their bits. The high piece is always finite, so an infinity goes into the low one, where
// it meets only the other operand's high piece and keeps its sign.
struct Pieces {
  Fragment high, low;

  static ENCFUSE_DEVICE Pieces of(const uint32_t (&words)[4]) {
    constexpr float kLargest = 0x1.ffcp127f;
    Pieces pieces;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = __uint_as_float(words[i]);
      float finite;
      asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(finite) : "f"(x), "f"(kLargest));
      pieces.high.words[i] = round_to_tf32(finite);
      pieces.low.words[i] = __float_as_uint(x - __uint_as_float(pieces.high.words[i]));
    }
    return pieces;
  }
};

}  // namespace encfuse
