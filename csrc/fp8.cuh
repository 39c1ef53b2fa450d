// FP8 operands: E4M3 values, and an fp32 scale for each row or for each block of a row.
#pragma once

#include <cuda_fp8.h>

#include "element.cuh"

namespace encfuse {

using e4m3 = __nv_fp8_e4m3;

// As a product's operand. The biases and results are T. The input has a scale for each row, or for each of a
// row's stages.
template <class T, bool kByStage>
struct Fp8;

template <class T, bool kByStage>
struct Storage<Fp8<T, kByStage>> {
  using type = T;
};

template <class Operand>
constexpr bool kIsFp8 = false;
template <class T, bool kByStage>
constexpr bool kIsFp8<Fp8<T, kByStage>> = true;

// Takes numbers up to `ceiling` to the top of E4M3's range. ops/fp8.py rounds in the same steps.
struct Scale {
  float value, reciprocal;

  ENCFUSE_DEVICE explicit Scale(float ceiling)
      : value(fmaxf(ceiling, 0x1p-100f) * (1.0f / 448)), reciprocal(1.0f / value) {}
};

ENCFUSE_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
}

}  // namespace encfuse
