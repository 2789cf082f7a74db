// The formats of a weight, as `project.cu` reads them: how a warp copies a tile of 16 rows by 128 columns to shared
// memory, and makes the tensor cores' A operands of it. Rows 2p and 2p + 1 of a tile are rows p and p + 8 of A.
#pragma once

#include <warpsmith/int4.cuh>

namespace warpsmith {

// The rows of a matrix that one warp multiplies. `rows` counts those from the first to the matrix's end.
struct Strip {
  const char* first;
  int64_t pitch;  // in bytes: between rows, or for 4 bits between groups
  int rows;
};

// A tile of a row-major matrix whose elements are BYTES wide. Its chunks of 16 bytes are swizzled for ldmatrix.
template <int BYTES>
struct RowMajorTile {
  static constexpr int CHUNKS = GROUP * BYTES / 16, ROWS_A_PASS = WARP / CHUNKS;
  uint4 chunks[STRIP][CHUNKS];

  __device__ __forceinline__ static Strip locate(const void* data, int64_t pitch, int row, int rows) {
    return {static_cast<const char*>(data) + row * pitch, pitch, rows - row};
  }

  // Beyond the matrix it gets zeros.
  __device__ __forceinline__ void fetch(const Strip& strip, int group, int k) {
    const int lane = threadIdx.x % WARP, chunk = lane % CHUNKS, offset = group * GROUP * BYTES + 16 * chunk;
    const char* from = strip.first + lane / CHUNKS * strip.pitch + offset;
    const int rows = offset < k * BYTES ? strip.rows - lane / CHUNKS : 0;
#pragma unroll
    for (int down = 0; down < STRIP; down += ROWS_A_PASS) {
      const int row = down + lane / CHUNKS;
      cp_async(&chunks[row][chunk ^ (row / 2)], from + down * strip.pitch, down < rows);
    }
  }

  // A lane's word of each of two chunks, for its even row and its odd one.
  __device__ __forceinline__ void read(uint32_t (&words)[4], int chunk) const {
    const int lane = threadIdx.x % WARP, pair = lane % 8;
    ldmatrix(words, &chunks[2 * pair + lane / 8 % 2][(chunk + lane / 16) ^ pair]);
  }
};

// The B operands for 32 columns of x. Each format has a Reader, whose `weights` gives the two A operands for them.
template <typename T>
__device__ __forceinline__ void read_inputs(uint32_t (&inputs)[4], const T* first, int pitch, int rows) {
  const int lane = threadIdx.x % WARP;
  ldmatrix(inputs, first + lane % rows * pitch + lane / 8 * 8);
}

template <Float16 T>
struct Dense {
  using Tile = RowMajorTile<2>;
  const Tile* tile;

  __device__ __forceinline__ void start(const Tile& next) { tile = &next; }

  __device__ __forceinline__ void weights(uint32_t (&operands)[2][4], int k) const {
    tile->read(operands[0], k / 8);
    tile->read(operands[1], k / 8 + 2);
  }

  __device__ __forceinline__ static void inputs(uint32_t (&operands)[4], const T* first, int pitch, int rows) {
    read_inputs(operands, first, pitch, rows);
  }
};

// A row's scale is left to the epilogue. ldmatrix gives a lane four neighbouring columns, where mma expects two and
// two. The order of a sum's terms is free, so x is read in that order too.
template <Float16 T, bool IS_INTEGER>
struct EightBits {
  using Tile = RowMajorTile<1>;
  const Tile* tile;

  __device__ __forceinline__ void start(const Tile& next) { tile = &next; }

  // Exactly, from the low byte of each half of a word. No value is converted, which would be slow.
  __device__ __forceinline__ static uint32_t widen(uint32_t bytes) {
    using Bits = Decoder<T>;
    const uint32_t sign = bytes & 0x80 * Bits::TWICE, rest = bytes & 0x7f * Bits::TWICE;
    if constexpr (IS_INTEGER) return fma_pairs<T>(rest | Bits::BIAS, Bits::ONE, sign | Bits::BIAS | Bits::MINUS);
    // The fields of e4m3 move to their places, and a power of two makes up for the exponent's other bias.
    constexpr uint32_t SHIFT = same<T, half> ? 7 : 4, POWER = (same<T, half> ? 0x5c00 : 0x7b80) * Bits::TWICE;
    return fma_pairs<T>(sign << 8 | rest << SHIFT, POWER, Bits::MINUS);
  }

  __device__ __forceinline__ void weights(uint32_t (&operands)[2][4], int k) const {
    uint32_t words[4];
    tile->read(words, k / 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      operands[i / 2][i % 2] = widen(__byte_perm(words[i], 0, 0x4140));
      operands[i / 2][i % 2 + 2] = widen(__byte_perm(words[i], 0, 0x4342));
    }
  }

  __device__ __forceinline__ static void inputs(uint32_t (&operands)[4], const T* first, int pitch, int rows) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Vector<uint32_t, 2> words = load<2>(as_words(first + lane / 4 % rows * pitch + 16 * i + lane % 4 * 4));
      operands[2 * i] = words.at[0];
      operands[2 * i + 1] = words.at[1];
    }
  }
};

template <Float16 T>
using Int8 = EightBits<T, true>;
template <Float16 T>
using E4m3 = EightBits<T, false>;

template <Float16 T>
struct Int4 {
  struct Tile : WeightTile {
    static constexpr int CHUNKS = sizeof(WeightTile) / 16;

    __device__ __forceinline__ static Strip locate(const void* data, int64_t pitch, int row, int rows) {
      return {static_cast<const char*>(data) + row / STRIP * sizeof(WeightTile), pitch, rows - row};
    }

    __device__ __forceinline__ void fetch(const Strip& strip, int group, int k) {
      const int lane = threadIdx.x % WARP;
      const uint4* from = reinterpret_cast<const uint4*>(strip.first + group * strip.pitch) + lane;
      const bool inside = strip.rows > 0 && group * GROUP < k;
#pragma unroll
      for (int i = 0; i < CHUNKS; i += WARP)
        if (i + WARP <= CHUNKS || i + lane < CHUNKS) cp_async(reinterpret_cast<uint4*>(this) + lane + i, from + i, inside);
    }
  };
  Decoder<T> decoder;

  __device__ __forceinline__ void start(const Tile& next) { decoder.read(next); }

  __device__ __forceinline__ void weights(uint32_t (&operands)[2][4], int k) const {
    decoder.decode(operands[0], k);
    decoder.decode(operands[1], k + 16);
  }

  __device__ __forceinline__ static void inputs(uint32_t (&operands)[4], const T* first, int pitch, int rows) {
    read_inputs(operands, first, pitch, rows);
  }
};

}  // namespace warpsmith
