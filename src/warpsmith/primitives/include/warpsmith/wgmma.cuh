// Hopper's tensor cores. A warpgroup of four warps starts a product whose operands stay in shared memory.
#pragma once

#include <warpsmith/ptx.cuh>

namespace warpsmith {

constexpr int WARPGROUP = 4 * WARP;

// An 8-bit float with 4 bits of exponent and 3 of mantissa. Only the tensor cores look inside it here.
struct e4m3 {
  uint8_t bits;
};

// The shuffle tells the compiler that the whole warp agrees, so addresses made from it go in uniform registers.
__device__ __forceinline__ int warpgroup_index() {
  only_if(SM_90A);
  return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
}

// A warpgroup hands registers back to the block's pool, or waits for more from it.
template <int REGISTERS>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// --8<-- [start:describe]
// How wgmma finds an operand that TMA laid out: rows of 128 bytes, swizzled in groups of 8.
// If those rows run along N, the next 64 columns are in another box, `box_bytes` on.
__device__ __forceinline__ uint64_t describe(const void* start, int box_bytes = 0) {
  constexpr uint64_t GROUP_BYTES = 8 * 128, SWIZZLE_128 = 1;
  const uint64_t address = (shared_address(start) & 0x3ffff) >> 4;
  return address | uint64_t(box_bytes >> 4) << 16 | GROUP_BYTES >> 4 << 32 | SWIZZLE_128 << 62;
}
// --8<-- [end:describe]

// Comes before the first wgmma of a batch, to order it after what the warps did to the sums.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes one group of the wgmma since the last commit.
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest PENDING groups.
template <int PENDING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Waits for every group, and keeps the compiler from reading `sums` any earlier.
template <typename T, int COUNT>
__device__ __forceinline__ void wgmma_finish(T (&sums)[COUNT]) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if constexpr (same<T, float>) asm volatile("" : "+f"(sums[i])::"memory");
    else asm volatile("" : "+r"(sums[i])::"memory");
  }
}

// The reverse of ldmatrix.
template <bool TRANSPOSED = false>
__device__ __forceinline__ void stmatrix(void* row, const uint32_t (&from)[4]) {
#define WARPSMITH_STMATRIX(MODE)                                                                                  \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 [%0], {%1, %2, %3, %4};"                         \
               ::"r"(shared_address(row)), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory")
  if constexpr (TRANSPOSED) WARPSMITH_STMATRIX(".trans");
  else WARPSMITH_STMATRIX("");
#undef WARPSMITH_STMATRIX
}

// PTX names every register of the sums.
#define WARPSMITH_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WARPSMITH_FIRST_32                                                                               \
  WARPSMITH_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31"
#define WARPSMITH_FIRST_64                                                                               \
  WARPSMITH_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, "   \
  "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WARPSMITH_NEXT_64 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, " \
  "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, " \
  "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, " \
  "%119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WARPSMITH_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define WARPSMITH_16(i) WARPSMITH_4(i), WARPSMITH_4(i + 4), WARPSMITH_4(i + 8), WARPSMITH_4(i + 12)
#define WARPSMITH_64(i) WARPSMITH_16(i), WARPSMITH_16(i + 16), WARPSMITH_16(i + 32), WARPSMITH_16(i + 48)

// After the operands come: add to the sums; a times 1; b times 1; a's rows run along K; b's run along N.
#define WARPSMITH_N128(TYPES)                                                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPES " {" WARPSMITH_FIRST_64 "}, "              \
               "%64, %65, 1, 1, 1, 0, 1;" : WARPSMITH_64(0) : "l"(a), "l"(b))
#define WARPSMITH_N256(TYPES)                                                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." TYPES " {" WARPSMITH_FIRST_64 ", "               \
               WARPSMITH_NEXT_64 "}, %128, %129, 1, 1, 1, 0, 1;" : WARPSMITH_64(0), WARPSMITH_64(64) : "l"(a), "l"(b))

// Starts to add a (64x16) times b (16xN) to sums (64xN), for N of 128 or 256. Each warp holds 16 rows.
// Each 8 columns of those are four sums in every lane, laid out as for `mma`.
template <Float16 T, int COUNT>
__device__ __forceinline__ void wgmma(float (&sums)[COUNT], uint64_t a, uint64_t b) {
  static_assert(COUNT == 64 || COUNT == 128);
  if constexpr (COUNT == 64 && same<T, half>) WARPSMITH_N128("f16.f16");
  else if constexpr (COUNT == 64) WARPSMITH_N128("bf16.bf16");
  else if constexpr (same<T, half>) WARPSMITH_N256("f16.f16");
  else WARPSMITH_N256("bf16.bf16");
}

// The same for e4m3: a is 64x32, and b is 128x32, since 8-bit operands must both run along K.
// Unless `accumulate`, the product replaces the sums.
__device__ __forceinline__ void wgmma_e4m3(float (&sums)[64], uint64_t a, uint64_t b, bool accumulate) {
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %66, 0;"
               "  wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" WARPSMITH_FIRST_64 "}, "
               "  %64, %65, keep, 1, 1; }"
               : WARPSMITH_64(0)
               : "l"(a), "l"(b), "r"(int(accumulate)));
}

#define WARPSMITH_SPARSE(SHAPE, SUMS, OPERANDS, ...)                                                             \
  if constexpr (same<T, half>)                                                                                   \
    asm volatile("wgmma.mma_async.sp.sync.aligned." SHAPE ".f32.f16.f16 {" SUMS "}, " OPERANDS ", 1, 1, 1, 0, 0;"   \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(metadata), "n"(PAIR));                                      \
  else                                                                                                           \
    asm volatile("wgmma.mma_async.sp.sync.aligned." SHAPE ".f32.bf16.bf16 {" SUMS "}, " OPERANDS ", 1, 1, 1, 0, 0;" \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(metadata), "n"(PAIR))

// The same for a 2:4 sparse a (64x32), and b (Nx32) with its rows along K, for N of 16, 64 or 128.
// Each warp gives the metadata of its 16 rows, as for `mma_sparse`.
template <Float16 T, int PAIR, int COUNT>
__device__ __forceinline__ void wgmma_sparse(float (&sums)[COUNT], uint64_t a, uint64_t b, uint32_t metadata) {
  static_assert(COUNT == 8 || COUNT == 32 || COUNT == 64);
  if constexpr (COUNT == 8) {
    WARPSMITH_SPARSE("m64n16k32", WARPSMITH_FIRST_8, "%8, %9, %10, %11", WARPSMITH_4(0), WARPSMITH_4(4));
  } else if constexpr (COUNT == 32) {
    WARPSMITH_SPARSE("m64n64k32", WARPSMITH_FIRST_32, "%32, %33, %34, %35", WARPSMITH_16(0), WARPSMITH_16(16));
  } else {
    WARPSMITH_SPARSE("m64n128k32", WARPSMITH_FIRST_64, "%64, %65, %66, %67", WARPSMITH_64(0));
  }
}

#undef WARPSMITH_SPARSE
#undef WARPSMITH_FIRST_8
#undef WARPSMITH_FIRST_32
#undef WARPSMITH_FIRST_64
#undef WARPSMITH_NEXT_64
#undef WARPSMITH_4
#undef WARPSMITH_16
#undef WARPSMITH_64
#undef WARPSMITH_N128
#undef WARPSMITH_N256

}  // namespace warpsmith
