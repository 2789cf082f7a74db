// wgmma with its A operand in registers.
#pragma once

#include <warpsmith/wgmma.cuh>

namespace warpsmith {

// PTX names every register of the sums.
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                               \
  NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
           ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)

// After the operands come: add to the sums; a times 1; b times 1; b's rows run along K.
#define START(SHAPE, TYPES, COUNT, OPERANDS)                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".f32." TYPES " {" NAMES_##COUNT "}, " OPERANDS ", 1, 1, 1, 0;" \
               : SUMS_##COUNT(0)                                                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define CASE(SHAPE, SUMS, OPERANDS)                                                       \
  if constexpr (COUNT == SUMS && same<T, half>) START(SHAPE, "f16.f16", SUMS, OPERANDS); \
  if constexpr (COUNT == SUMS && same<T, bfloat16>) START(SHAPE, "bf16.bf16", SUMS, OPERANDS)

// Starts to add a (64x16) times the transpose of b (Nx16) to sums (64xN), for N from 8 to 128.
// Each warp gives its 16 rows of `a` as for `mma`, and must leave those registers alone until the product is done.
template <Float16 T, int COUNT>
__device__ __forceinline__ void wgmma_from_registers(float (&sums)[COUNT], const uint32_t (&a)[4], uint64_t b) {
  static_assert(COUNT == 4 || COUNT == 8 || COUNT == 16 || COUNT == 32 || COUNT == 64);
  CASE("m64n8k16", 4, "{%4, %5, %6, %7}, %8");
  CASE("m64n16k16", 8, "{%8, %9, %10, %11}, %12");
  CASE("m64n32k16", 16, "{%16, %17, %18, %19}, %20");
  CASE("m64n64k16", 32, "{%32, %33, %34, %35}, %36");
  CASE("m64n128k16", 64, "{%64, %65, %66, %67}, %68");
}

#undef NAMES_4
#undef NAMES_8
#undef NAMES_16
#undef NAMES_32
#undef NAMES_64
#undef SUMS_4
#undef SUMS_8
#undef SUMS_16
#undef SUMS_32
#undef SUMS_64
#undef START
#undef CASE

}  // namespace warpsmith
