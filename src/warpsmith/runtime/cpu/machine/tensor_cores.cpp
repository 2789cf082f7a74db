// 16-bit floats, and the instructions that a whole warp does together: ldmatrix, mma.sync, mma.sp and WMMA.
#include <math.h>
#include <string.h>

#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

constexpr int MOST_ELEMENTS = 16;  // that a lane holds of a fragment

float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

template <typename T>
void gather_warp(Position position, const T& mine, T (&all)[LANES]) {
  if (gather_at(position, ~0u, &mine, sizeof(T), all) != ~0u)
    fail(position, 0, "needs its whole warp here, and some lanes have left the kernel");
}

void meet_warp(Position position) {
  char all[LANES];
  gather_warp(position, char(), all);
}

struct Share {
  float values[MOST_ELEMENTS];
};

int share_length(FragmentShape shape) { return shape.lines * shape.length / LANES; }

// Element (line, along) of a fragment whose shares are `lanes`.
template <typename Lane>
float element(const Lane* lanes, Share Lane::*share, FragmentShape shape, int line, int along) {
  const int length = share_length(shape);
  return (lanes[along / length * shape.lines + line].*share).values[along % length];
}

// Calls move(byte of the share, its address in the matrix, size) for this lane's run.
template <typename Move>
void walk_share(Position position, const void* matrix, unsigned pitch, FragmentShape shape, int size, Move move) {
  meet_warp(position);
  if (reinterpret_cast<uintptr_t>(matrix) % 16 || pitch * size % 16)
    fail(position, 0, "gives WMMA a misaligned matrix: it and each of its rows must start on 16 bytes");
  const int bytes = share_length(shape) * size, piece = std::min(bytes, 16);
  char* run = (char*)matrix + size_t(lane() % shape.lines) * pitch * size + lane() / shape.lines * bytes;
  for (int i = 0; i < bytes; i += piece) move(i, run + i, piece);
}

}  // namespace

float from_bfloat16(uint16_t bits) { return as_float(uint32_t(bits) << 16); }

uint16_t to_bfloat16(float value) {
  const uint32_t bits = as_bits(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A float's exponent is biased by 112 more than a half's, so one product mends it, for subnormals too.
float from_half(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return as_float(sign | 0x7f800000 | rest);
  return as_float(sign | rest) * 0x1p112f;
}

uint16_t to_half(float value) {
  const uint16_t sign = as_bits(value) >> 16 & 0x8000;
  const float size = fabsf(value);
  if (isnan(value)) return 0x7fff;
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | uint16_t(nearbyintf(size * 0x1p24f));
  const uint32_t bits = as_bits(size) - (112 << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

void load_matrices(uint32_t* to, const void* row, bool transposed) {
  struct Row {
    uint16_t at[8];
  } mine, rows[LANES];
  access(CALLER, row, sizeof(Row), Access::matrix_load);
  memcpy(&mine, row, sizeof(Row));
  gather_warp(CALLER, mine, rows);
  const int line = lane() / 4, along = lane() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    auto at = [&](int next) {
      return transposed ? rows[8 * i + along + next].at[line] : rows[8 * i + line].at[along + next];
    };
    to[i] = at(0) | uint32_t(at(1)) << 16;
  }
}

// A lane's registers each hold two neighbours along K. `a` has them for (row, K), (row + 8, K), (row, K + 8) and
// (row + 8, K + 8), and b0 and b1 for (K, col) and (K + 8, col). Its row or column is lane / 4.
void multiply_m16n8k16(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, bool bfloat16) {
  struct Operands {
    float pairs[6][2];
  } mine, lanes[LANES];
  const uint32_t registers[6] = {a[0], a[1], a[2], a[3], b0, b1};
  for (int i = 0; i < 12; ++i)
    mine.pairs[i / 2][i % 2] = (bfloat16 ? from_bfloat16 : from_half)(registers[i / 2] >> i % 2 * 16);
  gather_warp(CALLER, mine, lanes);
  for (int i = 0; i < 4; ++i) {
    const int row = lane() / 4, col = lane() % 4 * 2 + i % 2;
    double total = sums[i];
    for (int k = 0; k < 16; ++k)
      total += double(lanes[4 * row + k % 8 / 2].pairs[i / 2 + k / 8 * 2][k % 2]) *
               lanes[4 * col + k % 8 / 2].pairs[4 + k / 8][k % 2];
    sums[i] = total;
  }
}

// `a` is laid out as above, but holds only the kept values, and `b` has four registers, 8 apart along K.
// Each lane of the pair has two bits for each of 8 values: in its low half for one row, and in its high half for row + 8.
void multiply_sparse(float* sums, const uint32_t* a, const uint32_t* b, uint32_t metadata, int pair, bool bfloat16) {
  struct Operands {
    float pairs[8][2];
    uint32_t metadata;
  } mine{.metadata = metadata}, lanes[LANES];
  for (int i = 0; i < 16; ++i)
    mine.pairs[i / 2][i % 2] = (bfloat16 ? from_bfloat16 : from_half)((i < 8 ? a : b)[i / 2 % 4] >> i % 2 * 16);
  gather_warp(CALLER, mine, lanes);
  for (int i = 0; i < 4; ++i) {
    const int row = lane() / 4, col = lane() % 4 * 2 + i % 2;
    double total = sums[i];
    for (int kept = 0; kept < 16; ++kept) {
      const uint32_t places = lanes[4 * row + 2 * pair + kept / 8].metadata >> (i / 2 * 16 + kept % 8 / 2 * 4);
      if ((places & 3) >= (places >> 2 & 3)) fail(CALLER, 0, "gives mma.sp two places that are not in rising order");
      const int k = kept / 2 * 4 + (places >> kept % 2 * 2 & 3);
      total += double(lanes[4 * row + kept % 8 / 2].pairs[i / 2 + kept / 8 * 2][kept % 2]) *
               lanes[4 * col + k % 8 / 2].pairs[4 + k / 8][k % 2];
    }
    sums[i] = total;
  }
}

void load_fragment(void* to, const void* matrix, unsigned pitch, FragmentShape shape, int size) {
  const Position position = CALLER;
  walk_share(position, matrix, pitch, shape, size, [&](int byte, const char* address, int piece) {
    access(position, address, piece, Access::matrix_load);
    memcpy(static_cast<char*>(to) + byte, address, piece);
  });
}

void store_fragment(void* matrix, const void* from, unsigned pitch, FragmentShape shape, int size) {
  const Position position = CALLER;
  walk_share(position, matrix, pitch, shape, size, [&](int byte, char* address, int piece) {
    access(position, address, piece, Access::store);
    memcpy(address, static_cast<const char*>(from) + byte, piece);
  });
  meet_warp(position);
}

void transpose_fragment(float* values, FragmentShape shape) {
  struct Lane {
    Share share;
  } mine, lanes[LANES];
  const int length = share_length(shape);
  std::copy_n(values, length, mine.share.values);
  gather_warp(CALLER, mine, lanes);
  for (int i = 0; i < length; ++i)
    values[i] = element(lanes, &Lane::share, shape, lane() / shape.length * length + i, lane() % shape.length);
}

void multiply_fragments(float* sums, const float* a, FragmentShape of_a, const float* b, FragmentShape of_b) {
  struct Lane {
    Share a, b;
  } mine, lanes[LANES];
  std::copy_n(a, share_length(of_a), mine.a.values);
  std::copy_n(b, share_length(of_b), mine.b.values);
  gather_warp(CALLER, mine, lanes);
  auto at = [&](Share Lane::*share, FragmentShape shape, int row, int col) {
    return shape.column_major ? element(lanes, share, shape, col, row) : element(lanes, share, shape, row, col);
  };
  const int m = of_a.column_major ? of_a.length : of_a.lines, depth = of_a.lines * of_a.length / m;
  const int length = m * (of_b.lines * of_b.length / depth) / LANES;
  for (int i = 0; i < length; ++i) {
    double total = sums[i];
    for (int k = 0; k < depth; ++k)
      total += double(at(&Lane::a, of_a, lane() % m, k)) * at(&Lane::b, of_b, k, lane() / m * length + i);
    sums[i] = total;
  }
}

}  // namespace emulator
