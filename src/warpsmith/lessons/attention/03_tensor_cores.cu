// Attention on the tensor cores, with the scores kept in registers from one product to the next.
//
// Bottleneck: the CUDA cores' rate.
// Change:     both products use mma.sync. Its results are laid out as its first operand must be, so the weights
//             are rounded and go straight back in. V loads during Q @ K.T, and the next K during the product with V.
// Left:       each warp reads all of K and V from shared memory for 16 queries, and waits while it does its softmax.
#include <warpsmith/reduce.cuh>
#include <warpsmith/swizzle.cuh>
#include <warpsmith/vector.cuh>
using namespace warpsmith;

constexpr int WARPS = 4;  // tune: 4, 8
constexpr int KEYS = 64;  // tune: 32, 64, 128
constexpr int QUERIES = 16 * WARPS, THREADS = 32 * WARPS;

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
  const int top = blockIdx.x * QUERIES, y = threadIdx.x / WARP * 16, lane = threadIdx.x % WARP;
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
  uint32_t from_q[D / 16][4], pair[4];
  for (int i = 0; i < D / 16; ++i) ldmatrix(from_q[i], tiles.q.at(y + lane % 16, 16 * i + lane / 16 * 8));

  // A lane has a part of two rows, 8 apart. Four neighbouring lanes hold the rest of them.
  float largest[2] = {-FLT_MAX, -FLT_MAX}, sums[2] = {}, totals[D / 8][4] = {};
  for (int first = 0; first < end; first += KEYS) {
    tiles.v.template fetch<THREADS>(v, keys, D, first, 0);
    float s[KEYS / 8][4] = {};
#pragma unroll
    for (int i = 0; i < D / 16; ++i)
      for (int j = 0; j < KEYS / 16; ++j) {
        ldmatrix(pair, tiles.k.at(16 * j + lane % 16, 16 * i + lane / 16 * 8));
        mma<T>(s[2 * j], from_q[i], pair[0], pair[2]);
        mma<T>(s[2 * j + 1], from_q[i], pair[1], pair[3]);
      }
    await();
    tiles.k.template fetch<THREADS>(k, end, D, first + KEYS, 0);

    const bool on_edge = first + KEYS > (CAUSAL ? at_most(top + y, keys) : keys);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      auto score = [&](int i) -> float& { return s[i / 2][2 * row + i % 2]; };
      for (int i = 0; i < KEYS / 4; ++i) score(i) *= scale;
      if (on_edge) {
        const int limit = CAUSAL ? at_most(top + y + 8 * row + lane / 4 + 1, keys) : keys;
        for (int i = 0; i < KEYS / 4; ++i)
          if (first + i / 2 * 8 + lane % 4 * 2 + i % 2 >= limit) score(i) = -INFINITY;
      }
      float raised = largest[row];
      for (int i = 0; i < KEYS / 4; ++i) raised = fmaxf(raised, score(i));
      raised = warp_reduce<4>(raised, Max());
      const float shrink = fast_exp2(largest[row] - raised);
      largest[row] = raised;
      sums[row] *= shrink;
      for (int i = 0; i < KEYS / 4; ++i) sums[row] += score(i) = fast_exp2(score(i) - raised);
      for (auto& total : totals) total[2 * row] *= shrink, total[2 * row + 1] *= shrink;
    }

#pragma unroll
    for (int j = 0; j < KEYS / 16; ++j) {
      const uint32_t weights[4] = {pack<T>(s[2 * j][0], s[2 * j][1]), pack<T>(s[2 * j][2], s[2 * j][3]),
                                   pack<T>(s[2 * j + 1][0], s[2 * j + 1][1]),
                                   pack<T>(s[2 * j + 1][2], s[2 * j + 1][3])};
      for (int i = 0; i < D / 16; ++i) {
        ldmatrix<true>(pair, tiles.v.at(16 * j + lane % 16, 16 * i + lane / 16 * 8));
        mma<T>(totals[2 * i], weights, pair[0], pair[1]);
        mma<T>(totals[2 * i + 1], weights, pair[2], pair[3]);
      }
    }
    await();
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = warp_reduce<4>(sums[row], Sum()), share = keys ? 1 / sum : 0;
    const int query = top + y + 8 * row + lane / 4;
    if (query >= queries) continue;
    for (int i = 0; i < D / 8; ++i) update<2>(&out[query * D + 8 * i + lane % 4 * 2], &totals[i][2 * row], share, 0);
  }
}
