// Attention on the tensor cores, with the scores kept in registers from one product to the next.
//
// Bottleneck: the CUDA cores' rate.
// Change:     both products use mma.sync. Its results are laid out as its first operand must be, so the weights
//             are rounded and go straight back in. V loads during Q @ K.T, and the next K during the product with V.
//             A warp takes two strips of 16 queries, or else reading K and V from shared memory would be the limit.
// Left:       mma.sync has two thirds of Hopper's rate, and a warp's products wait while it does its softmax.
#include <warpsmith/reduce.cuh>
#include <warpsmith/swizzle.cuh>
#include <warpsmith/vector.cuh>
using namespace warpsmith;

constexpr int WARPS = 4;   // tune: 4, 8
constexpr int STRIPS = 2;  // tune: 1, 2
constexpr int KEYS = 32;   // tune: 32, 64, 128
constexpr int QUERIES = 16 * STRIPS * WARPS, THREADS = 32 * WARPS;
constexpr float HEADROOM = 8;   // a weight may reach 2^8
constexpr float MODEST = 1024;  // beyond this, a scaled score's rounding would show in its weight

constexpr Launch launch(int heads, int queries, int keys, int d, Gpu gpu) {
  if (gpu.arch < 80) return refuse("cp.async and this shape of mma need sm_80");
  if (d != 64 && d != 128) return refuse("the head size must be 64 or 128");
  return {.grid = {ceil_div(queries, QUERIES), heads}, .block = {THREADS}, .shared = (QUERIES + 2 * KEYS) * d * 2};
}

template <Float16 T, int D>
struct Tiles {
  SwizzledTile<T, QUERIES, D> q;
  SwizzledTile<T, KEYS, D> k, v;
};

template <Float16 T, int D, bool CAUSAL>
__global__ __launch_bounds__(THREADS) void attention(const T* q, const T* k, const T* v, T* out, int queries,
                                                     int keys, float scale) {
  Tiles<T, D>& tiles = *dynamic_shared<Tiles<T, D>>();
  const int top = blockIdx.x * QUERIES, y = threadIdx.x / WARP * 16 * STRIPS, lane = threadIdx.x % WARP;
  const int end = CAUSAL ? at_most(top + QUERIES, keys) : keys;
  q += blockIdx.y * queries * D, out += blockIdx.y * queries * D;
  k += blockIdx.y * keys * D, v += blockIdx.y * keys * D;
  scale *= 1.44269504f;  // log2(e): the hardware's exponential has base 2
  auto await = [] {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();  // the tile in flight is whole, and the other one has been read
  };

  tiles.q.template fetch<THREADS>(q, queries, D, top, 0);
  tiles.k.template fetch<THREADS>(k, keys, D, 0, 0);
  await();

  // A lane has a part of two rows of each strip, 8 apart. Four neighbouring lanes hold the rest of them.
  float largest[2 * STRIPS], sums[2 * STRIPS] = {}, totals[STRIPS][D / 8][4] = {};
  for (float& one : largest) one = -FLT_MAX;
  for (int first = 0; first < end; first += KEYS) {
    tiles.v.template fetch<THREADS>(v, keys, D, first, 0);
    float s[STRIPS][KEYS / 8][4] = {};
    uint32_t left[STRIPS][4], pair[4];
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      for (int m = 0; m < STRIPS; ++m) ldmatrix(left[m], tiles.q.at(y + 16 * m + lane % 16, 16 * i + lane / 16 * 8));
      for (int j = 0; j < KEYS / 16; ++j) {
        ldmatrix(pair, tiles.k.at(16 * j + lane % 16, 16 * i + lane / 16 * 8));
        for (int m = 0; m < STRIPS; ++m) {
          mma<T>(s[m][2 * j], left[m], pair[0], pair[2]);
          mma<T>(s[m][2 * j + 1], left[m], pair[1], pair[3]);
        }
      }
    }
    await();
    tiles.k.template fetch<THREADS>(k, end, D, first + KEYS, 0);

    // The weights need not be measured from the largest score, only from one so near it that none overflows. While
    // that holds nothing is rescaled, and a weight costs one multiply-add and one exponential.
    auto score = [&](int row, int i) -> float& { return s[row / 2][i / 2][row % 2 * 2 + i % 2]; };
    auto highest = [&](int row) {
      float found = score(row, 0);
      for (int i = 1; i < KEYS / 4; ++i) found = fmaxf(found, score(row, i));
      return found;
    };
    bool holds = scale > 0 && first + KEYS <= (CAUSAL ? at_most(top + y, keys) : keys);  // and no key is masked
#pragma unroll
    for (int row = 0; row < 2 * STRIPS; ++row)
      holds &= fmaf(highest(row), scale, -largest[row]) <= HEADROOM && fabsf(largest[row]) < MODEST;
    float factor = scale;
    if (!__all_sync(ALL_LANES, holds)) {
      factor = 1;
#pragma unroll
      for (int row = 0; row < 2 * STRIPS; ++row) {
        const int limit = CAUSAL ? at_most(top + y + 8 * row + lane / 4 + 1, keys) : keys;
        for (int i = 0; i < KEYS / 4; ++i)
          score(row, i) = i / 2 * 8 + i % 2 < limit - first - lane % 4 * 2 ? score(row, i) * scale : -INFINITY;
        const float raised = warp_reduce<4>(fmaxf(largest[row], highest(row)), Max());
        const float shrink = fast_exp2(largest[row] - raised);
        largest[row] = raised;
        sums[row] *= shrink;
        for (auto& total : totals[row / 2]) total[row % 2 * 2] *= shrink, total[row % 2 * 2 + 1] *= shrink;
      }
    }
#pragma unroll
    for (int row = 0; row < 2 * STRIPS; ++row)
      for (int i = 0; i < KEYS / 4; ++i)
        sums[row] += score(row, i) = fast_exp2(fmaf(score(row, i), factor, -largest[row]));

#pragma unroll
    for (int j = 0; j < KEYS / 16; ++j) {
      for (int m = 0; m < STRIPS; ++m)
        for (int r = 0; r < 4; ++r) {
          const float* weights = &s[m][2 * j + r / 2][r % 2 * 2];
          left[m][r] = pack<T>(weights[0], weights[1]);
        }
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        ldmatrix<true>(pair, tiles.v.at(16 * j + lane % 16, 16 * i + lane / 16 * 8));
        for (int m = 0; m < STRIPS; ++m) {
          mma<T>(totals[m][2 * i], left[m], pair[0], pair[1]);
          mma<T>(totals[m][2 * i + 1], left[m], pair[2], pair[3]);
        }
      }
    }
    await();
  }
#pragma unroll
  for (int row = 0; row < 2 * STRIPS; ++row) {
    const float sum = warp_reduce<4>(sums[row], Sum()), share = keys ? 1 / sum : 0;
    const int query = top + y + 8 * row + lane / 4;
    if (query >= queries) continue;
    for (int i = 0; i < D / 8; ++i) {
      const float* pair = &totals[row / 2][i][row % 2 * 2];
      *as_words(&out[query * D + 8 * i + lane % 4 * 2]) = pack<T>(share * pair[0], share * pair[1]);
    }
  }
}
