// Activations of an fp32 value that is about to be rounded to T.
#pragma once

#include "element.cuh"

namespace encfuse {

enum class Activation { none, relu, silu, quick_gelu, gelu_tanh, gelu };

// x * sigmoid(2 * y). For a 16-bit result the hardware's tanh is exact enough, and takes one instruction.
template <class T>
ENCFUSE_DEVICE float gate(float x, float y) {
  if constexpr (sizeof(T) == 4) {
    return __fdividef(x, 1.0f + expf(-2.0f * y));
  } else {
    float tanh_y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh_y) : "f"(y));
    return fmaf(0.5f * x, tanh_y, 0.5f * x);
  }
}

template <Activation kActivation, class T>
ENCFUSE_DEVICE float activate(float x) {
  if constexpr (kActivation == Activation::none) {
    return x;
  } else if constexpr (kActivation == Activation::relu) {
    return x < 0.0f ? 0.0f : x;  // fmaxf would swallow a NaN
  } else if constexpr (kActivation == Activation::silu) {
    return gate<T>(x, 0.5f * x);
  } else if constexpr (kActivation == Activation::quick_gelu) {
    return gate<T>(x, 0.851f * x);
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    return gate<T>(x, x * fmaf(x * x, 0.7978845608f * 0.044715f, 0.7978845608f));
  } else if constexpr (sizeof(T) == 4) {
    return 0.5f * x * (1.0f + erff(x * 0.70710678119f));
  } else {
    // A minimax fit of atanh(erf(x / sqrt 2)): GELU is within 2.6e-5, at a third of erff's instructions.
    const float square = fminf(x * x, 36.0f);
    return gate<T>(x, x * fmaf(square, fmaf(square, -3.5151685e-4f, 3.7005646e-2f), 0.79750788f));
  }
}

}  // namespace encfuse
