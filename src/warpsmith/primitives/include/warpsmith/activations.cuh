// Activations. They keep NaN, and make none from finite values.
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

enum class Activation { gelu, gelu_tanh, relu, sigmoid, silu, none };

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + __expf(-x)); }

template <Activation ACTIVATION>
__device__ __forceinline__ float activate(float x) {
  if constexpr (ACTIVATION == Activation::gelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
  if constexpr (ACTIVATION == Activation::gelu_tanh) return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
  if constexpr (ACTIVATION == Activation::relu) return x < 0 ? 0 : x;  // fmaxf would drop a NaN
  if constexpr (ACTIVATION == Activation::silu) return x * sigmoid(x);
  return ACTIVATION == Activation::sigmoid ? sigmoid(x) : x;
}

}  // namespace warpsmith
