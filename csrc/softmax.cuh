// Softmax over the rows of an accumulator, one block of keys at a time.
#pragma once

#include "wgmma.cuh"

namespace encfuse {

ENCFUSE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The running state of a lane's two rows. `kHugeScores` allows for additive masks near the lowest float,
// which overflow unless the maximum is taken off before they are scaled.
template <bool kHugeScores>
struct OnlineSoftmax {
  float log2_scale;
  float maxima[2] = {-INFINITY, -INFINITY};
  float sums[2] = {0.0f, 0.0f};  // of this lane's columns only, until `total`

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
      const float maximum = lanes_max<4>(fmaxf(even, odd));
      const float base = maximum == -INFINITY ? 0.0f : maximum;
      const float offset = __fmul_rn(base, log2_scale);
      auto weight = [&](float score) {
        return fast_exp2(kHugeScores ? (score - base) * log2_scale : fmaf(score, log2_scale, -offset));
      };
      rescale[half] =
          kHugeScores ? weight(maxima[half]) : fast_exp2(__fmul_rn(maxima[half], log2_scale) - offset);
      maxima[half] = maximum;
      even = sums[half] * rescale[half], odd = 0.0f;
#pragma unroll
      for (int i = 2 * half; i < kKeys / 2; i += 4) {
        even += scores[i] = weight(scores[i]);
        odd += scores[i + 1] = weight(scores[i + 1]);
      }
      sums[half] = even + odd;
    }
  }

  ENCFUSE_DEVICE float total(int half) const { return lanes_sum<4>(sums[half]); }
};

}  // namespace encfuse
