// FP8 operands: E4M3 values, and an fp32 scale for each row or for each block of a row.
#pragma once

#include <cuda_fp8.h>

#include "accumulator.cuh"

namespace encfuse {

using e4m3 = __nv_fp8_e4m3;

// As a product's operand. The biases and results are T. The input has a scale for each row, or, if `kBlock`
// is not 0, for that many channels of a row.
template <class T, int kBlock>
struct Fp8;

template <class T, int kBlock>
struct Storage<Fp8<T, kBlock>> {
  using type = T;
};

template <class Operand>
constexpr bool kIsFp8 = false;
template <class T, int kBlock>
constexpr bool kIsFp8<Fp8<T, kBlock>> = true;

template <class Operand>
constexpr int kScaleBlock = 0;
template <class T, int kBlock>
constexpr int kScaleBlock<Fp8<T, kBlock>> = kBlock;

// Takes numbers up to `ceiling` to the top of E4M3's range. ops/fp8.py rounds in the same steps.
struct Scale {
  float value, reciprocal;

  ENCFUSE_DEVICE explicit Scale(float ceiling)
      : value(fmaxf(ceiling, 0x1p-100f) * (1.0f / 448)), reciprocal(1.0f / value) {}
};

// Divides a warp's rows by their scales, and stores those of the first `rows`, `stride` apart.
template <int kColumns>
ENCFUSE_DEVICE void fit_to_e4m3(Accumulator<kColumns>& values, float* scales, int stride, int rows) {
  float ceilings[2] = {}, reciprocals[2];
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i)
    ceilings[values.half(i)] = fmaxf(ceilings[values.half(i)], fabsf(values[i]));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Scale scale(lanes_max<4>(ceilings[half]));
    const int row = values.row(2 * half);
    if (lane_index() % 4 == 0 && row < rows) scales[row * stride] = scale.value;
    reciprocals[half] = scale.reciprocal;
  }
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) values[i] *= reciprocals[values.half(i)];
}

ENCFUSE_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
}

}  // namespace encfuse
