// Attention's backward pass on mma.sync, for Turing, Ampere, Ada and sm_120. `layout.py` defines its constants.
//
//     S^T  = scale * K Q^T       recomputed, and from it P = exp(S - LSE)
//     dP^T = V dO^T              and from it dS = P * (dP - D), where D = rowsum(dO * O)
//     dV  += P^T dO
//     dK  += scale * dS^T Q
//     dQ  += scale * dS K
//
// A block keeps a tile of keys, and streams past it the queries of every head that shares them. Each warp owns
// STRIPS x 16 keys. Computed transposed, its P and dS are already the A operands for its own dV and dK, and stay in
// registers, as its V does. Only dQ sums over the warps' keys, so dS also goes to shared memory, and the warps divide
// that matmul by channels. Other blocks add to the same dQ, by atomics in float32. Where their order must be fixed, a
// head has only a few blocks, each of which takes several tiles in turn and has a copy of dQ to itself.
#pragma once

#include "arguments.cuh"

constexpr int KEYS = WARPS * STRIPS * 16, QUERIES = STREAMED, ROWS = 2 * STRIPS;  // ROWS are a lane's
constexpr int STAGES = SM_80 ? 2 : 1;  // with two, a step needs only one barrier

struct Arguments {
  Heads<const Element> q, k, v, grad;
  Heads<Element> k_grad, v_grad;
  const float *shifts, *offsets, *delta;  // see statistics.py
  float* dq_acc;                          // see unpack.py
  Batch batch;
  Order order;  // over the heads of `k_grad`
  int members;  // the heads of the queries for each of those
  Scoring scoring;
  Lines lines;
  Summary summary;
};

enum Number { SHIFT, OFFSET, DELTA, WORD, NUMBERS };  // that each query has

struct Stage {
  PaddedTile<Element, QUERIES, padded(D)> q;
  PaddedTile<Element, QUERIES, padded(DV)> grad;
  PaddedTile<Element, KEYS, QUERIES> ds;
  float numbers[NUMBERS][QUERIES];
};

struct Tiles {
  PaddedTile<Element, KEYS, padded(at_least(D, DV))> k;  // and in the end, dK and then dV
  Stage stages[STAGES];
};
static_assert(sizeof(Tiles) == SHARED_BYTES);

using Scores = Sums[STRIPS][AT_ONCE / 16];

// One block of queries of one head, on its way to a stage.
struct QueryCopy {
  TileCopy<decltype(Stage::q), THREADS> q;
  TileCopy<decltype(Stage::grad), THREADS> grad;
  ChunkCopy numbers;

  static __device__ __forceinline__ bool copies_numbers() {
    return threadIdx.x < (DROPS ? NUMBERS : WORD) * QUERIES / 4;
  }

  __device__ __forceinline__ void start(Stage& stage, const Arguments& args, const Sequence& seq, int sample, int head,
                                        int top) {
    start_rows<D>(q, stage.q, args.q.at(sample, head, seq.q_start), args.q.row, top, 0, seq.queries);
    start_rows<DV>(grad, stage.grad, args.grad.at(sample, head, seq.q_start), args.grad.row, top, 0, seq.queries);
    const int which = threadIdx.x / (QUERIES / 4), query = threadIdx.x % (QUERIES / 4) * 4;
    const float* words = reinterpret_cast<const float*>(args.scoring.words);
    const float* from = which == SHIFT    ? args.shifts
                        : which == OFFSET ? args.offsets
                        : which == DELTA  ? args.delta
                                          : words;
    if (copies_numbers())
      numbers.start(shared_address(stage.numbers) + 16 * threadIdx.x,
                    from + args.lines.of(sample, head, seq) + top + query, true);
    cp_async_commit();
  }

  __device__ __forceinline__ void finish(Stage& stage) const {
    q.finish(stage.q);
    grad.finish(stage.grad);
    if (copies_numbers()) numbers.finish(shared_address(stage.numbers) + 16 * threadIdx.x);
    cp_async_wait<0>();
  }
};

// dQ += dS K. Each register of a warp is added to 128 bytes in a row, and `unpack.py` puts them in order afterwards.
__device__ __forceinline__ void add_to_dq(float* dq_acc, Stage& stage, Tiles& tiles) {
  constexpr int WARPS_DOWN = at_most(QUERIES / 16, at_least(1, WARPS / (DQ_WIDTH > 32 ? DQ_WIDTH / 32 : 1)));
  constexpr int DOWN = ceil_div(QUERIES / 16, WARPS_DOWN), ACROSS = ceil_div(BLOCKS_D, WARPS / WARPS_DOWN);
  static_assert(WARPS % WARPS_DOWN == 0 && DOWN * WARPS_DOWN * 16 == QUERIES);
  const int warp = threadIdx.x / WARP, top = warp % WARPS_DOWN * DOWN, left = warp / WARPS_DOWN * ACROSS;
  auto exists = [&](int j) { return WARPS / WARPS_DOWN * ACROSS == BLOCKS_D || left + j < BLOCKS_D; };
  if (!exists(0)) return;
  Sums dq[DOWN][ACROSS] = {};
#pragma unroll
  for (int depth = 0; depth < KEYS; depth += 16) {
    Fragment ds[DOWN], keys[1];
    for (int i = 0; i < DOWN; ++i) read_fragment<Operand::a, false>(ds[i], stage.ds, 16 * top, 16 * i, depth);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      if (!exists(j)) break;
      read_fragment<Operand::b, false>(keys[0], tiles.k, 16 * left, 16 * j, depth);
      multiply<Element>(dq, ds, keys, j);
    }
  }
  dq_acc += top * 16 * DQ_PITCH + left * 256 + threadIdx.x % WARP;
#pragma unroll
  for (int i = 0; i < DOWN; ++i)
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
#pragma unroll
      for (int e = 0; e < 8; ++e)
        if (exists(j)) atomicAdd(dq_acc + i * 16 * DQ_PITCH + j * 256 + e * WARP, dq[i][j].halves[e / 4][e % 4]);
}

// All that one tile of keys gives to the gradients.
__device__ __forceinline__ void differentiate(const Arguments& args, const Work& own, const Sequence& seq, int tile) {
  Tiles& tiles = *dynamic_shared<Tiles>();
  const Scoring& scoring = args.scoring;
  const Visits<QUERIES> visits(args.summary, own.batch, own.head, tile, seq.queries_of(tile * KEYS, (tile + 1) * KEYS));
  const int y = warp_index() * 16 * STRIPS, left = tile * KEYS + y;  // the warp's first key
  const Span seeing = seq.queries_of(left, left + 16 * STRIPS);
  const float scale = scoring.pending_scale() * LOG2_OF_E, kept_scale = scoring.kept_scale();

  // Prologue. V comes straight to the registers, where it stays.
  TileCopy<decltype(tiles.k), THREADS> k_copy;
  QueryCopy query_copy;
  start_rows<D>(k_copy, tiles.k, args.k.at(own.batch, own.kv_head, seq.k_start), args.k.row, tile * KEYS,
                seq.real.first, seq.real.end);
  cp_async_commit();
  Visit next = visits[0];
  if (visits.count) query_copy.start(tiles.stages[0], args, seq, own.batch, own.head * args.members, next.start);
  Fragment v[BLOCKS_DV][STRIPS];
  uint32_t key_words[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const int key = left + Sums::row_of(row);
    const Element* values = args.v.at(own.batch, own.kv_head, seq.k_start + key) + Sums::col_of(0);
#pragma unroll
    for (int i = 0; i < 2 * BLOCKS_DV; ++i)
      v[i / 2][row / 2][i % 2 * 2 + row % 2] = seq.real.holds(key) && 8 * i < DV ? *as_words(values + 8 * i) : 0;
    if constexpr (DROPS) key_words[row] = scoring.words[scoring.key_words_at + key];
  }
  k_copy.finish(tiles.k);
  if (visits.count) query_copy.finish(tiles.stages[0]);
  cp_async_wait<0>();
  __syncthreads();
  Sums dk[STRIPS][BLOCKS_D] = {}, dv[STRIPS][BLOCKS_DV] = {};

  // Main loop, over the blocks of queries, and for each over the heads.
#pragma unroll 1
  for (int block = 0, member = 0, current = 0; block < visits.count; current = (current + 1) % STAGES) {
    Stage &stage = tiles.stages[current], &next_stage = tiles.stages[(current + 1) % STAGES];
    const Visit visit = next;
    const Work work = {own.batch, own.head * args.members + member};
    if (++member == args.members) {
      member = 0;
      next = visits[++block];
    }
    auto start_next = [&] {
      if (block < visits.count)
        query_copy.start(next_stage, args, seq, own.batch, own.head * args.members + member, next.start);
    };
    if constexpr (STAGES > 1) start_next();

#pragma unroll
    for (int first = 0; first < QUERIES; first += AT_ONCE) {
      const int top = visit.start + first;
      Fragment p[AT_ONCE / 16][STRIPS], ds[AT_ONCE / 16][STRIPS] = {};
      if (top < seeing.end && top + AT_ONCE > seeing.first) {
        // S^T = K Q^T
        Scores s = {}, dp = {}, dcap;
#pragma unroll
        for (int depth = 0; depth < BLOCKS_D; ++depth) {
          Fragment k[STRIPS];
          for (int i = 0; i < STRIPS; ++i) read_fragment<Operand::a, true>(k[i], tiles.k, y, 16 * i, 16 * depth);
          multiply_by_tile<Element, true>(s, k, stage.q, first, 16 * depth);
        }
        each(s, [&](float& score, int row, int col) {
          element(dcap, row, col) = scoring.score(score);
          if constexpr (ADDS)
            score += scoring.bias_at(work, seq, top + Sums::col_of(0) + col, left + Sums::row_of(row));
        });
        if (HIDES && visit.is_partial) {
          const int64_t index = args.summary.blocks.of(work.batch, work.head, tile, visit.start / QUERIES);
          hide_by_bits<KEYS>(s, args.summary.bits + index * (QUERIES * KEYS / 32) + y, first);
        }
        const Span common = seq.common_keys(top, top + AT_ONCE);
        if (left < common.first || left + 16 * STRIPS > common.end)
          hide_outside(s, left, top, [&](int key) { return seq.queries_of(key, key + 1); });

        // dP^T = V dO^T
#pragma unroll
        for (int depth = 0; depth < BLOCKS_DV; ++depth)
          multiply_by_tile<Element, true>(dp, v[depth], stage.grad, first, 16 * depth);

        // P and dS, in the places of S and dP. Past the sequence's end the offset is infinite, and P is zero.
        each(s, [&](float& score, int row, int col) {
          auto number = [&](Number which) {
            return load<2>(&stage.numbers[which][first + Sums::col_of(0) + col / 2 * 2]).at[col % 2];
          };
          const float weight = fast_exp2(fmaf(score - number(SHIFT), scale, -number(OFFSET)));
          const bool is_kept = !DROPS || scoring.keeps(__float_as_uint(number(WORD)), key_words[row]);
          float& grad = element(dp, row, col);
          grad = weight * ((is_kept ? grad * kept_scale : 0) - number(DELTA)) * element(dcap, row, col);
          score = is_kept ? weight : 0;
        });

        // dV += P^T dO and dK += dS^T Q
#pragma unroll
        for (int depth = 0; depth < AT_ONCE / 16; ++depth) {
          for (int i = 0; i < STRIPS; ++i) {
            round_to_fragment<Element>(p[depth][i], s[i][depth]);
            round_to_fragment<Element>(ds[depth][i], dp[i][depth]);
          }
          multiply_by_tile<Element, false>(dv, p[depth], stage.grad, 0, first + 16 * depth);
          multiply_by_tile<Element, false>(dk, ds[depth], stage.q, 0, first + 16 * depth);
        }
      }
      for (int i = 0; i < STRIPS; ++i)
        for (int j = 0; j < AT_ONCE / 16; ++j) write_fragment(ds[j][i], stage.ds, y, 16 * i, first + 16 * j);
    }

    // dQ += dS K. With one stage, the next queries wait in the registers that S and dP have left.
    if constexpr (STAGES > 1) cp_async_wait<0>();
    else start_next();
    __syncthreads();  // dS is whole, these queries have been read, and with two stages the next are there
    const int64_t line = args.lines.of(work.batch, work.head, seq) + visit.start;
    add_to_dq(args.dq_acc + line * DQ_PITCH + (DETERMINISTIC ? own.rank : 0) * 16 * DQ_WIDTH, stage, tiles);
    if constexpr (STAGES == 1) {
      if (block < visits.count) query_copy.finish(next_stage);
      __syncthreads();  // the next queries are there, and dS has been read
    }
  }

  // Epilogue. The scales are applied once here, and not to every dS and P.
  each(dk, [&](float& value, int, int) { value *= scoring.scale; });
  each(dv, [&](float& value, int, int) { value *= kept_scale; });
  __syncthreads();  // K has been read
  const int token = seq.k_start + left;
  store_rows<D>(dk, tiles.k, args.k_grad.at(own.batch, own.head, token), args.k_grad.row, seq.keys - left);
  store_rows<DV>(dv, tiles.k, args.v_grad.at(own.batch, own.head, token), args.v_grad.row, seq.keys - left);
}

// The first keys are seen by the most queries, so they are scheduled first.
__global__ __launch_bounds__(THREADS) void attention_mma_backward(const __grid_constant__ Arguments args) {
  const Work own = args.order.locate(blockIdx.x);
  const Sequence seq = args.batch.at(own.batch);
  for (int tile = own.rank; tile * KEYS < seq.keys; tile += args.order.tiles) {
    differentiate(args, own, seq, tile);
    if constexpr (!DETERMINISTIC) break;
    __syncthreads();  // dV has left the tile of K
  }
}
