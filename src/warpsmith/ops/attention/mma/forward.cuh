// Attention's forward pass on mma.sync, for Turing, Ampere, Ada and sm_120. `layout.py` defines its constants.
//
//     S = scale * Q K^T        P = softmax(S)        O = P V
//
// It is FlashAttention-2 (https://arxiv.org/abs/2307.08691), as in the last attention lesson. A block keeps a tile of
// queries and each warp STRIPS x 16 of them, so the warps share only the keys and values. V loads during Q K^T, and the
// next K during P V, so one buffer for each is enough.
#pragma once

#include <warpsmith/reduce.cuh>

#include "arguments.cuh"

constexpr int QUERIES = WARPS * STRIPS * 16, KEYS = STREAMED, ROWS = 2 * STRIPS;  // ROWS are a lane's
constexpr bool HOLDS_Q = STRIPS * BLOCKS_D <= 8;                                  // in 32 registers
constexpr float HEADROOM = 8;                                                     // an element of P may reach 2^8
constexpr float LARGEST_OFFSET =
    256;  // one below this is rounded by less than 2^-16, which P in 16 bits does not notice

struct Arguments {
  Heads<const Element> q, k, v;
  Heads<Element> out;
  Heads<float> lse, peak_and_total;  // either may be null
  Heads<const Sink> sinks;           // and so may these
  Batch batch;
  Order order;
  Scoring scoring;
  Lines lines;
  Summary summary;
};

struct Tiles {
  SwizzledTile<Element, QUERIES, padded(at_least(D, DV))> q;  // and in the end, O
  SwizzledTile<Element, KEYS, padded(D)> k;
  SwizzledTile<Element, KEYS, padded(DV)> v;
};
static_assert(sizeof(Tiles) == SHARED_BYTES);

using Scores = Sums[STRIPS][KEYS / 16];
using Outputs = Sums[STRIPS][BLOCKS_DV];

// The online softmax of a lane's rows, each of which it shares with three neighbours.
//
// `row_max` need not be the true maximum, only so near it that nothing overflows. While that holds nothing is rescaled,
// and an element of P costs one multiply-add and one exponential. No row's result depends on what the others do.
struct Softmax {
  float scale;  // with log2(e), since the hardware's exponential has base 2
  float row_max[ROWS], row_sum[ROWS] = {};

  __device__ __forceinline__ Softmax(float pending_scale) : scale(pending_scale * LOG2_OF_E) {
    for (float& one : row_max) one = -FLT_MAX;  // not -inf, so that a row with no key makes no NaN
  }

  __device__ __forceinline__ float offset(int row) const { return __fmul_rn(row_max[row], scale); }
  __device__ __forceinline__ bool is_large(int row) const { return !(fabsf(offset(row)) <= LARGEST_OFFSET); }
  __device__ __forceinline__ bool is_near(int row, float score) const {
    return fmaf(score, scale, -offset(row)) <= HEADROOM && !is_large(row);
  }

  // Turns S into P, which lacks its division by row_sum.
  __device__ __forceinline__ void absorb(Scores& s, Outputs& acc) {
    float found[ROWS];
    each(s, [&](float score, int row, int col) { found[row] = col ? fmaxf(found[row], score) : score; });
    bool is_settled = true;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) is_settled &= is_near(row, found[row]);
    if (!__all_sync(ALL_LANES, is_settled)) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const float peak = warp_reduce<4>(found[row], Max());
        const float rescale = move_to(row, is_near(row, peak) ? row_max[row] : fmaxf(row_max[row], peak));
        // A large maximum is subtracted before the scale is applied, which is exact however large the scores.
        const float shift = is_large(row) ? row_max[row] : 0;
        each_of_row(acc, row, [&](float& value, int, int) { value *= rescale; });
        each_of_row(s, row, [&](float& score, int, int) { score -= shift; });
      }
    }
    each(s, [&](float& score, int row, int) {
      score = fast_exp2(fmaf(score, scale, is_large(row) ? 0 : -offset(row)));
      row_sum[row] += score;
    });
  }

  // Returns the factor that the row's accumulators need.
  __device__ __forceinline__ float move_to(int row, float new_max) {
    const float rescale = fast_exp2((row_max[row] - new_max) * scale);
    row_max[row] = new_max;
    row_sum[row] *= rescale;
    return rescale;
  }
};

// O = acc / row_sum, once any sink has joined the softmax: see statistics.py.
__device__ __forceinline__ void epilogue(const Arguments& args, const Work& work, const Sequence& seq, int top,
                                         Softmax& softmax, Outputs& acc, Tiles& tiles) {
  const float scale = args.scoring.pending_scale();
  float factors[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    float &row_max = softmax.row_max[row], &row_sum = softmax.row_sum[row];
    row_sum = warp_reduce<4>(row_sum, Sum());
    float rescale = args.scoring.kept_scale(), peak = row_max * scale;
    if (args.sinks.base) {
      const float sink = float(*args.sinks.at(0, work.head, 0));
      const float unscaled = fabsf(sink) <= FLT_MAX ? fminf(fmaxf(sink / scale, -FLT_MAX), FLT_MAX) : sink;
      rescale *= softmax.move_to(row, fmaxf(row_max, unscaled));
      row_sum += fast_exp2((unscaled - row_max) * softmax.scale);
      if (row_max == unscaled) peak = sink;
    }
    factors[row] = row_sum == 0 ? 0 : rescale / row_sum;

    const int query = top + Sums::row_of(row), token = seq.q_start + query;
    if (query >= seq.queries || threadIdx.x % 4) continue;
    if (args.lse.base) *args.lse.at(work.batch, work.head, token) = peak + logf(row_sum);
    if (args.peak_and_total.base)
      store<float, 2>(args.peak_and_total.at(work.batch, work.head, token), {row_max, row_sum});
  }
  // A query that sees no key gives zeros, even if a value that it does not see is NaN.
  each(acc, [&](float& value, int row, int) { value = softmax.row_sum[row] == 0 ? 0 : value * factors[row]; });
  store_rows<DV>(acc, tiles.q, args.out.at(work.batch, work.head, seq.q_start + top), args.out.row, seq.queries - top);
}

__global__ __launch_bounds__(THREADS) void attention_mma(const __grid_constant__ Arguments args) {
  Tiles& tiles = *dynamic_shared<Tiles>();
  const Scoring& scoring = args.scoring;
  const Work work = args.order.locate(blockIdx.x);
  const Sequence seq = args.batch.at(work.batch);
  const int tile = args.order.tiles - 1 - work.rank;  // the last queries see the most keys, so they are scheduled first
  if (tile * QUERIES >= seq.queries) return;
  const Visits<KEYS> visits(args.summary, work.batch, work.head, tile,
                            seq.keys_of(tile * QUERIES, (tile + 1) * QUERIES));
  const int y = warp_index() * 16 * STRIPS, top = tile * QUERIES + y;  // the warp's first query
  const Span seen = seq.keys_of(top, top + 16 * STRIPS), common = seq.common_keys(top, top + 16 * STRIPS);

  const Element* k = args.k.at(work.batch, work.kv_head, seq.k_start);
  const Element* v = args.v.at(work.batch, work.kv_head, seq.k_start);
  TileCopy<decltype(tiles.k), THREADS> k_copy;
  TileCopy<decltype(tiles.v), THREADS> v_copy;
  auto await = [](auto& copy, auto& to) {
    copy.finish(to);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();  // the tile in flight is whole, and the other one has been read
  };

  // Prologue.
  Visit next = visits[0];
  TileCopy<decltype(tiles.q), THREADS> q_copy;
  start_rows<D>(q_copy, tiles.q, args.q.at(work.batch, work.head, seq.q_start), args.q.row, tile * QUERIES, 0,
                seq.queries);
  start_rows<D>(k_copy, tiles.k, k, args.k.row, next.start, seq.real.first, seq.real.end);
  q_copy.finish(tiles.q);
  await(k_copy, tiles.k);
  Fragment q[BLOCKS_D][STRIPS];
  auto read_q = [&](int depth) {
    for (int i = 0; i < STRIPS; ++i) read_fragment<Operand::a, true>(q[depth][i], tiles.q, y, 16 * i, 16 * depth);
  };
#pragma unroll
  for (int depth = 0; depth < HOLDS_Q * BLOCKS_D; ++depth) read_q(depth);
  uint32_t query_words[ROWS];
  if constexpr (DROPS)
    for (int row = 0; row < ROWS; ++row)
      query_words[row] = scoring.words[args.lines.of(work.batch, work.head, seq) + top + Sums::row_of(row)];
  Softmax softmax(scoring.pending_scale());
  Outputs acc = {};

  // Main loop. On the band's edge, a warp that sees none of a block only helps to copy it.
#pragma unroll 1
  for (int step = 0; step < visits.count; ++step) {
    const Visit visit = next;
    const int left = visit.start;
    const bool sees_some = left < seen.end && left + KEYS > seen.first;
    next = visits[step + 1];

    // S = Q K^T
    start_rows<DV>(v_copy, tiles.v, v, args.v.row, left, seq.real.first, seq.real.end);
    Scores s = {};
    if (sees_some) {
#pragma unroll
      for (int depth = 0; depth < BLOCKS_D; ++depth) {
        if constexpr (!HOLDS_Q) read_q(depth);
        multiply_by_tile<Element, true>(s, q[depth], tiles.k, 0, 16 * depth);
      }
    }
    await(v_copy, tiles.v);
    start_rows<D>(k_copy, tiles.k, k, args.k.row, next.start, seq.real.first,
                  step + 1 < visits.count ? seq.real.end : 0);

    if (sees_some) {
      // P = softmax(S)
      each(s, [&](float& score, int row, int col) {
        scoring.score(score);
        if constexpr (ADDS) score += scoring.bias_at(work, seq, top + Sums::row_of(row), left + Sums::col_of(0) + col);
      });
      if (HIDES && visit.is_partial) {
        const int64_t block = args.summary.blocks.of(work.batch, work.head, tile, left / KEYS);
        hide_by_bits<QUERIES>(s, args.summary.bits + block * (QUERIES * KEYS / 32) + y, 0);
      }
      if (left < common.first || left + KEYS > common.end)
        hide_outside(s, top, left, [&](int query) { return seq.common_keys(query, query + 1); });
      softmax.absorb(s, acc);
      if constexpr (DROPS) {
        const uint32_t* key_words = scoring.words + scoring.key_words_at + left + Sums::col_of(0);
        each(s,
             [&](float& p, int row, int col) { p = scoring.keeps(query_words[row], __ldg(key_words + col)) ? p : 0; });
      }

      // O += P V
#pragma unroll
      for (int depth = 0; depth < KEYS / 16; ++depth) {
        Fragment p[STRIPS];
        for (int i = 0; i < STRIPS; ++i) round_to_fragment<Element>(p[i], s[i][depth]);
        multiply_by_tile<Element, false>(acc, p, tiles.v, 0, 16 * depth);
      }
    }
    await(k_copy, tiles.k);
  }

  // Epilogue.
  epilogue(args, work, seq, top, softmax, acc, tiles);
}
