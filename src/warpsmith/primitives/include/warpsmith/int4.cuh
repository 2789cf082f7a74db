// A 4-bit weight as the kernels read it. ops/quantized/int4/packing.py describes the format.
#pragma once

#include <warpsmith/dependent_launch.cuh>
#include <warpsmith/ptx.cuh>
#include <warpsmith/vector.cuh>

namespace warpsmith {

constexpr int STRIP = 16, GROUP = 128;

// One group of each of a strip's rows. A word of codes is a lane's share of one A operand of the tensor cores.
struct alignas(16) WeightTile {
  Vector<uint32_t, 4> codes[2][WARP];  // a lane's words for each half of the group
  uint32_t scales[STRIP / 2];          // pairs of bfloat16
  uint8_t zero_points[STRIP];
};

// a * b + c, for two pairs of 16-bit elements.
template <Float16 T>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (same<T, half>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Turns a lane's codes into 16-bit weights, (code - zero point) * scale, two at a time.
//
// No integer is converted, which would run at an eighth of the rate. BIAS is the power of two from which T counts in
// steps of one, so a code that is ORed into its bits makes BIAS + code. The subtraction is exact, and the product
// rounds once. The trick is from Kim et al., https://arxiv.org/abs/2211.10017.
template <Float16 T>
struct Decoder {
  static constexpr uint32_t TWICE = 0x10001, MINUS = 0x8000 * TWICE;
  static constexpr uint32_t BIAS = (same<T, half> ? 0x6400 : 0x4300) * TWICE;  // 1024 or 128
  static constexpr uint32_t ONE = (same<T, half> ? 0x3c00 : 0x3f80) * TWICE;
  Vector<uint32_t, 4> codes[2];
  uint32_t scales[2], offsets[2];  // of the lane's two rows. An offset is -(BIAS + zero point)

  __device__ __forceinline__ void read(const WeightTile& tile) {
    const int lane = threadIdx.x % WARP, pair = lane / 4;
    codes[0] = tile.codes[0][lane];
    codes[1] = tile.codes[1][lane];
    uint32_t both = tile.scales[pair];
    if constexpr (same<T, half>) both = pack<half>(__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000));
    scales[0] = __byte_perm(both, 0, 0x1010);
    scales[1] = __byte_perm(both, 0, 0x3232);
    offsets[0] = tile.zero_points[2 * pair] * TWICE + (MINUS | BIAS);
    offsets[1] = tile.zero_points[2 * pair + 1] * TWICE + (MINUS | BIAS);
  }

  // The A operand for the 16 columns of the tile from `k`.
  __device__ __forceinline__ void decode(uint32_t (&operand)[4], int k) const {
    const uint32_t word = codes[k / 64].at[k / 16 % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t biased;  // (a & b) | c. Left to itself, the compiler spends an instruction on each constant
      asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(biased) : "r"(word >> 4 * i), "n"(0xf * TWICE), "n"(BIAS));
      const uint32_t steps = fma_pairs<T>(biased, ONE, offsets[i % 2]);
      operand[i] = fma_pairs<T>(steps, scales[i % 2], MINUS);  // adding -0 changes nothing
    }
  }
};

}  // namespace warpsmith
