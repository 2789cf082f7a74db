// The commonest epilogue, out = activation(sums + bias), worked out in the accumulators' layout and stored by TMA.
//
// wgmma takes most of the bandwidth of shared memory. This passes each element through it once, in 16 bits, where
// `Linear` stages floats. So it hides behind the other consumer's main loop even when K is short.
//
// It stores whole subtiles, and those at the end of a tile or of the matrix overlap their neighbours. The host uses it
// only where both hold the same bits, which is where K is not split.
#pragma once

#include "store.cuh"

// `Bias` is the type of its elements, or Absent. With SAVES, the activation's input goes to `saved`.
template <typename Out, typename Bias, Activation ACTIVATION, bool SAVES>
struct Direct {
  using Staged = Out;
  static constexpr bool BIASED = !same<Bias, Absent>;
  TensorMap<Out, 64, 64> maps[1 + SAVES];  // of `out` and `saved`
  const Bias* bias;
  int cols;

  __device__ __forceinline__ void prefetch(Box box) const {
    const int x = threadIdx.x % WARPGROUP * (128 / sizeof(Bias));
    for (const auto& map : maps)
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
                                           int top, int left, Subtile<Out> (&buffers)[BUFFERS], int group) {
  constexpr int OUTPUTS = 1 + SAVES, STORES = PARTS * Subtile<Out>::COUNT * OUTPUTS;
  const int warp_top = threadIdx.x / WARP % 4 * 16;
  const bool is_leader = threadIdx.x % WARPGROUP == 0;
  if (box.rows == 0) return;
#pragma unroll
  for (int i = 0; i < STORES; ++i) {
    const int output = i % OUTPUTS, part = i / OUTPUTS % PARTS, first = at_most(i / OUTPUTS / PARTS * 64, MMA_N - 64);
    const int row = top + 64 * part, col = left + first;
    uint32_t words[16];
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float2 bias = epilogue.bias_at(row + warp_top + j % 2 * 8, col + j / 2 * 8);
      const float x = alpha * sums[part][first / 2 + 2 * j] + bias.x;
      const float y = alpha * sums[part][first / 2 + 2 * j + 1] + bias.y;
      words[j] = output ? pack<Out>(saturate(x), saturate(y))
                        : pack<Out>(activate<ACTIVATION>(x), activate<ACTIVATION>(y));
    }

    // A buffer is free once the leader has seen its last store end, and a barrier has told the others.
    // With two, the barrier that publishes one subtile does that for the next.
    Subtile<Out>& subtile = buffers[i % BUFFERS];
    if (BUFFERS == 1 || (i == 0 && STORES % 2)) {
      if (is_leader) tma_store_wait<0>();
      sync_warpgroup(group);
    }
    subtile.write(words, 0);
    fence_for_tma();
    if (BUFFERS > 1 && is_leader) tma_store_wait<0>();
    sync_warpgroup(group);
    if (is_leader) tma_store(epilogue.maps[output], SWAP ? col : row, SWAP ? row : col, subtile.at(0, 0));
  }
}
