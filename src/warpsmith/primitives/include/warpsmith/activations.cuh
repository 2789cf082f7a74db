// Activations. They keep NaN, and make none from finite values.
#pragma once

#include <warpsmith/ptx.cuh>

namespace warpsmith {

enum class Activation { gelu, gelu_tanh, relu, sigmoid, silu, none };

constexpr float LOG2_OF_E = 1.44269504f;

// 1 / (1 + 2^exponent), in two special-function calls. Division would put range checks around its own.
__device__ __forceinline__ float logistic(float exponent) {
  float result = 1 + fast_exp2(exponent);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

__device__ __forceinline__ float sigmoid(float x) { return logistic(-LOG2_OF_E * x); }

// GELU's (1 + tanh(u)) / 2, as sigmoid(2u), which does not cancel for negative u.
constexpr float GELU_LINEAR = 1.59576912f, GELU_CUBIC = 0.044715f * GELU_LINEAR;
__device__ __forceinline__ float gelu_tanh_gate(float x) {
  return logistic(x * (-LOG2_OF_E * GELU_LINEAR - LOG2_OF_E * GELU_CUBIC * (x * x)));
}

// The standard normal CDF, in half the instructions of erf. The polynomial is that of primitives/activations.py.
__device__ __forceinline__ float normal_cdf(float x) {
  const float size = fabsf(x);
  float fit = (((-1.13431153e-06f * size + 1.9810288e-05f) * size - 9.90690587e-05f) * size - 3.28875384e-04f) * size;
  fit = ((((fit + 7.28513774e-03f) * size - 0.052626613f) * size - 0.459173639f) * size - 1.15110814f) * size;
  const float tail = fast_exp2(fit - 1);
  return x > 0 ? 1 - tail : tail;
}

template <Activation ACTIVATION>
__device__ __forceinline__ float activate(float x) {
  if constexpr (ACTIVATION == Activation::gelu) return x * normal_cdf(x);
  if constexpr (ACTIVATION == Activation::gelu_tanh) return x * gelu_tanh_gate(x);
  if constexpr (ACTIVATION == Activation::relu) return x < 0 ? 0 : x;  // fmaxf would drop a NaN
  if constexpr (ACTIVATION == Activation::silu) return x * sigmoid(x);
  return ACTIVATION == Activation::sigmoid ? sigmoid(x) : x;
}

// An activation's value and its derivative, which share their special-function calls.
struct Tangent {
  float value, slope;
};

template <Activation ACTIVATION>
__device__ __forceinline__ Tangent tangent(float x) {
  const float value = activate<ACTIVATION>(x);
  if constexpr (ACTIVATION == Activation::gelu) {
    const float density = 0.39894228f * fast_exp2(-0.5f * LOG2_OF_E * (x * x));
    return {value, normal_cdf(x) + x * density};
  }
  if constexpr (ACTIVATION == Activation::gelu_tanh) {
    const float gate = gelu_tanh_gate(x), square = fminf(x * x, 1e4f);  // or 0 times infinity would be NaN
    return {value, gate + value * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * square)};
  }
  if constexpr (ACTIVATION == Activation::relu) return {value, x <= 0 ? 0.0f : 1.0f};
  if constexpr (ACTIVATION == Activation::silu) return {value, sigmoid(x) + value * (1 - sigmoid(x))};
  return {value, ACTIVATION == Activation::sigmoid ? value * (1 - value) : 1};
}

// An activation's input, as it is kept for the backward pass. Every activation is a straight line well before this
// limit, and the limit's cube is finite.
__device__ __forceinline__ float saturate(float x) { return x > 4096 ? 4096 : x < -4096 ? -4096 : x; }

}  // namespace warpsmith
