// Clipping to bounds that live in device memory, as torch.clamp does it: a NaN stays one.
#pragma once

#include "element.cuh"

namespace encfuse {

struct BoundsAddresses {
  const void* lower;  // null for none
  const void* upper;
};

template <class T>
struct Bounds {
  Word<T> lower, upper;

  static ENCFUSE_DEVICE Word<T> read(const void* bound, float absent) {
    const T value = bound ? *static_cast<const T*>(bound) : T(absent);
    if constexpr (sizeof(T) == 4) {
      return value;
    } else {
      return {value, value};
    }
  }

  Bounds() = default;
  ENCFUSE_DEVICE Bounds(const BoundsAddresses& at)
      : lower(read(at.lower, -INFINITY)), upper(read(at.upper, INFINITY)) {}

  template <int kSize>
  ENCFUSE_DEVICE Vector<T, kSize> operator()(const Vector<T, kSize>& vector) const {
    return vector.of_words([&](int i) {
      Word<T> x = vector.word(i);
      if constexpr (sizeof(T) == 4) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(lower));
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(upper));
        return x;
      } else {
        return __hmin2_nan(__hmax2_nan(x, lower), upper);
      }
    });
  }

  // Rounds and clips elements `i` and `i + 1` of an accumulator.
  template <class Sums>
  ENCFUSE_DEVICE Vector<T, 2> pair_at(const Sums& sums, int i) const {
    return (*this)(Vector<T, 2>::of([&](int next) { return sums[i + next]; }));
  }

  template <class Sums>
  ENCFUSE_DEVICE float at(const Sums& sums, int i) const {
    return pair_at(sums, i & ~1)[i % 2];
  }
};

}  // namespace encfuse
