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
  Pair<T> lower, upper;

  ENCFUSE_DEVICE Bounds(const BoundsAddresses& at) {
    lower.x = lower.y = at.lower ? *static_cast<const T*>(at.lower) : T(-INFINITY);
    upper.x = upper.y = at.upper ? *static_cast<const T*>(at.upper) : T(INFINITY);
  }

  ENCFUSE_DEVICE uint32_t operator()(uint32_t pair) const {
    const Pair<T> clipped = __hmin2_nan(__hmax2_nan(reinterpret_cast<Pair<T>&>(pair), lower), upper);
    return reinterpret_cast<const uint32_t&>(clipped);
  }

  ENCFUSE_DEVICE Vector<T> operator()(Vector<T> vector) const {
#pragma unroll
    for (uint32_t& pair : vector.words) pair = (*this)(pair);
    return vector;
  }

  // Rounds and clips element `i` of an accumulator, together with its neighbour.
  template <class Sums>
  ENCFUSE_DEVICE float at(const Sums& sums, int i) const {
    const float2 pair = unpack<T>((*this)(pack<T>(sums[i & ~1], sums[i | 1])));
    return i % 2 ? pair.y : pair.x;
  }
};

}  // namespace encfuse
