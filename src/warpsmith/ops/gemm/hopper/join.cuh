// Two ways to add up a tile whose K was split among blocks, with no second kernel. Both add in a fixed order.
#pragma once

#include "store.cuh"

// Within a cluster: each block stages all its sums, and then finishes a share of the subtiles, reading the other
// blocks' shared memory. That block has no other tile, so `subtiles` may be the ring's memory.
template <typename Epilogue>
__device__ __forceinline__ void join_cluster(const Accumulators& sums, float alpha, const Epilogue& epilogue,
                                             const Box& box, int top, int left, Subtile<float>* subtiles) {
  using Partial = Subtile<float>;
  constexpr int MOST_SLICES = 8;
  const Fragments<float> fragments(sums, alpha);
#pragma unroll
  for (int i = 0; i < PARTS * Partial::COUNT; ++i)
    subtiles[i].write(fragments.words[i / Partial::COUNT], i % Partial::COUNT * Partial::SIDE);
  cluster_sync();

  const int plane = blocks_sharing_loads(), slices = gridDim.z;
  const int first_rank = cluster_rank() - blockIdx.z * plane;
#pragma unroll 1
  for (int i = blockIdx.z; i < PARTS * Partial::COUNT; i += slices) {
    const auto read = [&](int y, int x) {
      Values<float> partials[MOST_SLICES];
#pragma unroll
      for (int slice = 0; slice < MOST_SLICES; ++slice)  // all the loads come first, to be in flight together
        partials[slice] = slice < slices ? in_block(subtiles + i, first_rank + slice * plane)->read(y, x)
                                         : Values<float>::of([](int) { return -0.0f; });
      return Values<typename Epilogue::Staged>::of([&](int j) {
        float sum = partials[0][j];
        for (int slice = 1; slice < MOST_SLICES; ++slice) sum += partials[slice][j];
        return sum;
      });
    };
    apply<Partial>(epilogue, box, top + i / Partial::COUNT * 64, left + i % Partial::COUNT * Partial::SIDE, read);
  }
  cluster_sync();  // shared memory must outlive the other blocks' reads
}

// A kernel argument, for stream-K. Each warp of each block has a place for its sums, and a flag that begins as 0.
// The worker that has a tile's last step adds those of the workers before it, which the GPU started earlier.
struct Workspace {
  float4* partials;
  int* flags;

  static constexpr int WARPS = MMA_M / (16 * PARTS), VECTORS = PARTS * MMA_N / 8;  // of a tile, and of a thread

  __device__ __forceinline__ static int slot(int worker) {
    return (worker * __clusterSizeInBlocks() + cluster_rank()) * WARPS + threadIdx.x / WARP % WARPS;
  }

  __device__ __forceinline__ void send(const Accumulators& sums, int worker) const {
    float4* to = partials + slot(worker) * VECTORS * WARP + threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const float* own = &sums[i / (MMA_N / 8)][i % (MMA_N / 8) * 4];
      to[i * WARP] = {own[0], own[1], own[2], own[3]};
    }
    __syncwarp();  // so that one lane's release covers the stores of all
    if (threadIdx.x % WARP == 0) asm volatile("st.release.gpu.b32 [%0], 1;" ::"l"(flags + slot(worker)) : "memory");
  }

  __device__ __forceinline__ void add(Accumulators& sums, int worker) const {
    for (int flag = 0; !flag;)
      asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(flag) : "l"(flags + slot(worker)) : "memory");
    const float4* from = partials + slot(worker) * VECTORS * WARP + threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      float* own = &sums[i / (MMA_N / 8)][i % (MMA_N / 8) * 4];
      const float4 theirs = from[i * WARP];
      own[0] += theirs.x;
      own[1] += theirs.y;
      own[2] += theirs.z;
      own[3] += theirs.w;
    }
  }
};
