// The commonest epilogue, out = activation(sums + bias), worked out in the accumulators' layout and stored by TMA.
//
// wgmma takes most of the bandwidth of shared memory. This passes each element through it once, in 16 bits, where
// `Linear` stages floats. So it hides behind the other consumer's main loop even when K is short.
//
// It stores whole subtiles, and those at the end of a tile or of the matrix may overlap their neighbours. The host
// uses it only where both hold the same bits, which is where K is not split.
#pragma once

#include "store.cuh"

// A tile's last columns make a narrower subtile, as far as TMA's swizzles go. It has a tensor map of its own.
constexpr int LAST_SIDE = (MMA_N - 1) % 64 < 16 ? 16 : (MMA_N - 1) % 64 < 32 ? 32 : 64;
using Maps = TensorMap<half, 64, 64>[LAST_SIDE < 64 ? 2 : 1];  // TMA only moves the bits, so bfloat16 goes as half

// Subtile i of the CUTS holds `side` columns of one part of the sums.
constexpr int CUTS = PARTS * ceil_div(MMA_N, 64);
struct Cut {
  int part, first, side;

  __device__ constexpr Cut(int i) : part(i % PARTS), first(i / PARTS * 64), side(64) {
    if (first + side > MMA_N) side = LAST_SIDE, first = MMA_N - side;
  }
};

// Without pingpong the tensor cores would idle while a tile is stored, which takes long, since every SM stores at
// once. So its last KEPT subtiles are only rounded, into KEPT_WORDS registers, and leave during the next main loop.
__device__ constexpr int count_kept() {
  int count = 0;
  for (int words = 0; count < CUTS && (words += Cut(CUTS - 1 - count).side / 4) <= KEPT_WORDS;) ++count;
  return count;
}
constexpr int KEPT = count_kept();

// A warpgroup's way to TMA.
template <typename T>
struct Outlet : Staging<T> {
  const Maps* maps;  // these three are of its latest tile
  int top, left;
  int waiting;  // how many of `kept` have yet to leave
  uint32_t kept[at_least(KEPT, 1)][16];

  __device__ __forceinline__ void begin(const Maps& own_maps, int own_top, int own_left, bool is_inside) {
    maps = &own_maps, top = own_top, left = own_left;
    waiting = is_inside ? KEPT : 0;
  }

  // Stores subtile i, as the tile's `turn`-th. A buffer is free once the leader has seen its last store end, and a
  // barrier has told the others.
  __device__ __forceinline__ void send(const uint32_t (&words)[16], int i, const Maps& to, int turn, bool is_inside) {
    const auto [part, first, side] = Cut(i);
    const bool is_leader = threadIdx.x % WARPGROUP == 0;
    Subtile<T>& subtile = this->buffers[turn % BUFFERS];
    if (turn == 0 || turn >= BUFFERS) {
      if (is_leader) turn == 0 ? tma_store_wait<0>() : tma_store_wait<BUFFERS - 1>();
      this->sync();
    }
    subtile.write(words, 0, side);
    fence_for_tma();
    this->sync();
    const int m = top + 64 * part, n = left + first;
    if (is_leader && is_inside) tma_store(to[side < 64], SWAP ? n : m, SWAP ? m : n, reinterpret_cast<half*>(&subtile));
  }

  // Sends those that wait, until only so many do.
  __device__ __forceinline__ void drain(int remaining) {
    if constexpr (KEPT > 0) {
#pragma unroll 1
      for (; waiting > remaining; --waiting)
        with_constant<CUTS - KEPT, CUTS>(CUTS - waiting, [&](int i) {
          send(kept[i - (CUTS - KEPT)], i, *maps, i, true);
        });
    }
  }
};

// `Bias` is the type of its elements, or Absent. With SAVES, the activation's input goes to `saved`.
template <typename Out, typename Bias, Activation ACTIVATION, bool SAVES>
struct Direct {
  using Staged = Out;
  static constexpr bool BIASED = !same<Bias, Absent>;
  Maps maps[1 + SAVES];  // of `out` and `saved`
  const Bias* bias;
  int cols;

  __device__ __forceinline__ void prefetch(Box box) const {
    const int x = threadIdx.x % WARPGROUP * (128 / sizeof(Bias));
    for (const Maps& of_output : maps)
      for (const auto& map : of_output)
        if (x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    if (BIASED && x < box.cols) asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + box.corner.col + x));
  }

  // For a thread's two neighbours, where `top` and `left` are those of an 8 x 8 matrix of them.
  __device__ __forceinline__ float2 bias_at(int top, int left) const {
    const int lane = threadIdx.x % WARP;
    if constexpr (!BIASED) {
      return {-0.0f, -0.0f};
    } else if constexpr (SWAP) {
      const float both = bias[at_most(top + lane / 4, cols - 1)];
      return {both, both};
    } else {
      const auto pair = load<2>(bias + at_most(left, cols - 8) + lane % 4 * 2);
      return {float(pair.at[0]), float(pair.at[1])};
    }
  }
};

template <typename Out, typename Bias, Activation ACTIVATION, bool SAVES>
__device__ __forceinline__ void store_tile(const Accumulators& sums, float alpha,
                                           const Direct<Out, Bias, ACTIVATION, SAVES>& epilogue, const Box& box,
                                           int top, int left, Outlet<Out>& outlet) {
  static_assert(!(SAVES && KEPT), "only one output's subtiles can wait");
  constexpr int OUTPUTS = 1 + SAVES;
  const int warp_top = top + threadIdx.x / WARP % 4 * 16;
  if (!KEPT && !box.rows) return;  // with KEPT, a way past the loop would keep the last tile's words alive in it
  outlet.begin(epilogue.maps[0], top, left, box.rows);
#pragma unroll
  for (int turn = 0; turn < CUTS * OUTPUTS; ++turn) {
    const int i = turn / OUTPUTS, output = turn % OUTPUTS;
    const auto [part, first, side] = Cut(i);
    uint32_t own[16];
    auto& words = i < CUTS - KEPT ? own : outlet.kept[i - (CUTS - KEPT)];
#pragma unroll
    for (int j = 0; j < side / 4; ++j) {
      const float2 bias = epilogue.bias_at(warp_top + 64 * part + j % 2 * 8, left + first + j / 2 * 8);
      const float x = alpha * sums[part][first / 2 + 2 * j] + bias.x;
      const float y = alpha * sums[part][first / 2 + 2 * j + 1] + bias.y;
      words[j] = output ? pack<Out>(saturate(x), saturate(y))
                        : pack<Out>(activate<ACTIVATION>(x), activate<ACTIVATION>(y));
    }
    if (i < CUTS - KEPT) outlet.send(words, i, epilogue.maps[output], turn, box.rows);
  }
}
