// Moves several elements with one instruction, and writes a GEMM's results.
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

// The alignment is what lets the compiler use one load or store for all N. The address must honour it.
template <typename T, int N>
struct alignas(N * sizeof(T)) Vector {
  T at[N];
};

template <int N, typename T>
__device__ __forceinline__ Vector<T, N> load(const T* from) {
  return *reinterpret_cast<const Vector<T, N>*>(from);
}

template <int N, typename T>
__device__ __forceinline__ Vector<T, N> load_or_zero(const T* from, bool inside) {
  Vector<T, N> values = {};
  if (inside) values = load<N>(from);
  return values;
}

template <typename T, int N>
__device__ __forceinline__ void store(T* to, const Vector<T, N>& values) {
  *reinterpret_cast<Vector<T, N>*>(to) = values;
}

// For 16-bit elements that only pass through. Left as halves, the compiler would unpack and repack each pair.
__device__ __forceinline__ uint32_t* as_words(void* elements) { return static_cast<uint32_t*>(elements); }
__device__ __forceinline__ const uint32_t* as_words(const void* elements) {
  return static_cast<const uint32_t*>(elements);
}

// c = alpha * sums + beta * c, for N neighbours. When beta is 0, c may hold NaN, and must not be read.
template <int N, typename T>
__device__ __forceinline__ void update(T* c, const float* sums, float alpha, float beta) {
  Vector<T, N> values = load_or_zero<N>(c, beta != 0);
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = T(alpha * sums[i] + beta * float(values.at[i]));
  store(c, values);
}

}  // namespace warpsmith
