// Writes out a 4-bit weight in floats. Four fifths of the traffic is stores, so the threads are laid out for those:
// each has 8 neighbouring columns of two rows, and gathers their codes from four lanes' words, through L1.
#include <warpsmith/int4.cuh>
using namespace warpsmith;

constexpr int THREADS = 128, TILES = 4;  // a block's tiles follow one another along K

constexpr Launch launch(int groups, int strips) {
  return {.grid = {ceil_div(groups, TILES) * strips}, .block = {THREADS}};
}

// The codes of a thread's columns, and the scales and zero points of its rows.
struct Share {
  uint32_t words[4], scales;
  uint8_t zero_points[2];
};

// `out` has n rows of `pitch` elements, which may reach into the weight's padding.
template <typename T>
__global__ __launch_bounds__(THREADS) void dequantize_int4(const int* data, T* out, int n, int pitch, int groups,
                                                           int strips) {
  const int across = ceil_div(groups, TILES), strip = blockIdx.x / across, first = blockIdx.x % across * TILES;
  const int pair = threadIdx.x / 16, chunk = threadIdx.x % 16;
  wait_for_previous_kernel();

  Share shares[TILES];  // all are loaded before any is used, so that the loads are in flight together
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    const int64_t group = at_most(first + t, groups - 1);
    const WeightTile& tile = reinterpret_cast<const WeightTile*>(data)[group * strips + strip];
    for (int i = 0; i < 4; ++i) shares[t].words[i] = tile.codes[chunk / 8][4 * pair + i].at[chunk / 2 % 4];
    for (int i = 0; i < 2; ++i) shares[t].zero_points[i] = tile.zero_points[2 * pair + i];
    shares[t].scales = tile.scales[pair];
  }

#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      // As in Decoder, but in float32, which sm_75 has too. The product is exact, so it is rounded once.
      constexpr uint32_t BIAS = 0x4b000000;  // 2^23
      const float scale = T(__uint_as_float(shares[t].scales >> 16 * second << 16));
      const float offset = __uint_as_float(BIAS | shares[t].zero_points[second]);
      Vector<T, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t code = shares[t].words[i / 2] >> (i % 2 * 16 + chunk % 2 * 8 + second * 4) & 15;
        values.at[i] = T((__uint_as_float(BIAS | code) - offset) * scale);
      }
      const int row = strip * STRIP + 2 * pair + second, col = (first + t) * GROUP + 8 * chunk;
      if (row >= n || col >= pitch) continue;
      T* to = out + int64_t(row) * pitch + col;
      if (pitch % 8 == 0) {
        store(to, values);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (col + i < pitch) to[i] = values.at[i];
    }
}
