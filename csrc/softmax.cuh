// Softmax over the rows of an accumulator, one block of keys at a time.
#pragma once

#include "accumulator.cuh"

namespace encfuse {

ENCFUSE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// For a sum of weights, which is at least 1.
ENCFUSE_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The running state of a lane's two rows. `kHugeScores` allows for additive masks near the lowest float,
// which overflow unless the maximum is taken off before they are scaled.
template <bool kHugeScores>
struct OnlineSoftmax {
  float log2_scale;
  float maxima[2] = {-INFINITY, -INFINITY};
  float sums[2] = {0.0f, 0.0f};  // of this lane's columns only, until `total`

  // Raises a row's maximum, and returns the factor that brings earlier weights to the new one.
  ENCFUSE_DEVICE float raise(int half, float maximum) {
    const float old = maxima[half];
    maxima[half] = maximum;
    return factor_from(half, old);
  }

  ENCFUSE_DEVICE float factor_from(int half, float other_maximum) const {
    return kHugeScores ? weight(half, other_maximum)
                       : fast_exp2(__fmul_rn(other_maximum, log2_scale) - offset(half));
  }

  ENCFUSE_DEVICE float base(int half) const { return maxima[half] == -INFINITY ? 0.0f : maxima[half]; }
  ENCFUSE_DEVICE float offset(int half) const { return __fmul_rn(base(half), log2_scale); }

  ENCFUSE_DEVICE float weight(int half, float score) const {
    return fast_exp2(kHugeScores ? (score - base(half)) * log2_scale
                                 : fmaf(score, log2_scale, -offset(half)));
  }

  // Turns scores into weights that are not yet normalised; `rescale` receives the factors for earlier
  // results.
  template <int kKeys>
  ENCFUSE_DEVICE void update(Accumulator<kKeys>& scores, float (&rescale)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = maxima[half], odd = -INFINITY;
#pragma unroll
      for (int i = 2 * half; i < kKeys / 2; i += 4)
        even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      rescale[half] = raise(half, lanes_max<4>(fmaxf(even, odd)));
      even = sums[half] * rescale[half], odd = 0.0f;
#pragma unroll
      for (int i = 2 * half; i < kKeys / 2; i += 4) {
        even += scores[i] = weight(half, scores[i]);
        odd += scores[i + 1] = weight(half, scores[i + 1]);
      }
      sums[half] = even + odd;
    }
  }

  ENCFUSE_DEVICE float total(int half) const { return lanes_sum<4>(sums[half]); }
};

}  // namespace encfuse
