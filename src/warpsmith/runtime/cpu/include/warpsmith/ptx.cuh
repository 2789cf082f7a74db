// Stands in for primitives/include/warpsmith/ptx.cuh, which says what each of these does.
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

template <typename T>
__forceinline__ T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator_dynamic_shared);
}

__forceinline__ void cp_async(void* to, const void* from, bool inside) {
  emulator::copy_async(to, from, 16, inside ? 16 : 0);
}

__forceinline__ void cp_async_commit() { emulator::commit_copies(); }

template <int PENDING>
__forceinline__ void cp_async_wait() {
  emulator::wait_for_copies(PENDING);
}

template <bool TRANSPOSED = false>
__forceinline__ void ldmatrix(uint32_t (&to)[4], const void* row) {
  emulator::load_matrices(to, row, TRANSPOSED);
}

template <Float16 T>
__forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::multiply_m16n8k16(sums, a, b0, b1, same<T, bfloat16>);
}

template <Float16 T, int PAIR>
__forceinline__ void mma_sparse(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t metadata) {
  emulator::multiply_sparse(sums, a, b, metadata, PAIR, same<T, bfloat16>);
}

template <Float16 T>
__forceinline__ uint32_t pack(float low, float high) {
  return T(low).bits | uint32_t(T(high).bits) << 16;
}

__forceinline__ float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

}  // namespace warpsmith
