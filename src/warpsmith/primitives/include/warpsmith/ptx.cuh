// The instructions, up to sm_80's, that CUDA C++ has no name for.
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

// The block's dynamic shared memory, whose size the launch gives.
template <typename T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char all_dynamic_shared[];
  return reinterpret_cast<T*>(all_dynamic_shared);
}

// PTX addresses shared memory by a 32-bit offset.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
// Turing has no cp.async. Its copy is done at once, so there is nothing to wait for.
__device__ __forceinline__ void cp_async(void* to, const void* from, bool inside) {
  *static_cast<uint4*>(to) = inside ? __ldg(static_cast<const uint4*>(from)) : uint4{};
}
__device__ __forceinline__ void cp_async_commit() {}
template <int PENDING>
__device__ __forceinline__ void cp_async_wait() {}
#else
// --8<-- [start:cp_async]
// Starts to copy 16 bytes from global to shared memory, or zeros if not `inside`. No register holds them.
__device__ __forceinline__ void cp_async(void* to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
}

// Makes one group of this thread's copies since the last commit.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's newest PENDING groups. Other threads need a barrier after it to see them.
template <int PENDING>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
// --8<-- [end:cp_async]
#endif

// Turing's mma, which takes only half, and is 8 deep: see `mma` for the layouts.
__device__ __forceinline__ void shallow_mma(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// --8<-- [start:mma]
// The warp loads four 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the addresses of the rows of
// matrix i. Each lane gets, in to[i], two neighbours of row lane / 4: or of that column, if TRANSPOSED.
template <bool TRANSPOSED = false>
__device__ __forceinline__ void ldmatrix(uint32_t (&to)[4], const void* row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The warp adds a (16x16) times b (16x8) to sums (16x8). A lane holds columns lane % 4 * 2 and the next,
// of row lane / 4 in sums[0] and sums[1], and of the row 8 below in sums[2] and sums[3].
template <Float16 T>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define WARPSMITH_MMA(TYPES)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 "                                        \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  only_if(SM_80 || same<T, half>);
  if constexpr (!SM_80) {
    shallow_mma(sums, a[0], a[1], b0);
    shallow_mma(sums, a[2], a[3], b1);
  } else if constexpr (same<T, half>) WARPSMITH_MMA("f16.f16");
  else WARPSMITH_MMA("bf16.bf16");
#undef WARPSMITH_MMA
}
// --8<-- [end:mma]

// The same for a 2:4 sparse a (16x32), given as its 16x16 kept values, and b (32x8). Of every four lanes, the first
// or the second PAIR says in `metadata` where the values of their two rows belong: see ops/sparse/packing.py.
template <Float16 T, int PAIR>
__device__ __forceinline__ void mma_sparse(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4],
                                           uint32_t metadata) {
#define WARPSMITH_MMA(TYPES)                                                                                  \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." TYPES ".f32 "                             \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"                   \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),               \
        "r"(metadata), "n"(PAIR))
  if constexpr (same<T, half>) WARPSMITH_MMA("f16.f16");
  else WARPSMITH_MMA("bf16.bf16");
#undef WARPSMITH_MMA
}

__device__ __forceinline__ uint32_t bits_of(half value) { return __half_as_ushort(value); }
__device__ __forceinline__ uint32_t bits_of(bfloat16 value) { return __bfloat16_as_ushort(value); }

// Rounds two floats into one register, as mma and stmatrix take them.
template <Float16 T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (!SM_80) pair = bits_of(T(low)) | bits_of(T(high)) << 16;
  else if constexpr (same<T, half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// One instruction, where exp2f spends three more on results too small to be normal floats. These become zero.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace warpsmith
