// One row across a cluster of blocks, which meet through distributed shared memory.
//
// Bottleneck: a row of half a megabyte fits in no SM, so its second pass went back to memory.
// Change:     eight blocks each keep an eighth of the row in shared memory, and read each other's partial results.
// Left:       the cluster's barrier is a cost that a narrow row cannot repay.
#include <warpsmith/cluster.cuh>
#include <warpsmith/online_softmax.cuh>
#include <warpsmith/reduce.cuh>
using namespace warpsmith;

constexpr int CLUSTER = 8;    // tune: 2, 4, 8
constexpr int THREADS = 512;  // tune: 128, 256, 512

constexpr Launch launch(int rows, int cols, Gpu gpu) {
  if (gpu.arch < 90) return refuse("clusters need sm_90");
  if (cols % 4) return refuse("the width must be a multiple of 4, so that every row starts on 16 bytes");
  const int vectors = ceil_div(cols / 4, CLUSTER);
  if (vectors > (gpu.shared - 1024) / 16) return refuse("a block's part of the row must fit in its shared memory");
  if (rows >= (1 << 30) / CLUSTER) return refuse("there are too many rows for a cluster each");
  return {.grid = {rows * CLUSTER}, .block = {THREADS}, .shared = 16 * vectors};
}

__global__ __cluster_dims__(CLUSTER) void softmax(const float* x, float* out, int rows, int cols) {
  extern __shared__ float4 kept[];
  __shared__ Partial of_block;
  const int most = ceil_div(cols / 4, CLUSTER), first = cluster_rank() * most;
  const int count = at_most(most, cols / 4 - first);
  const float4* from = reinterpret_cast<const float4*>(x + blockIdx.x / CLUSTER * cols) + first;
  float4* to = reinterpret_cast<float4*>(out + blockIdx.x / CLUSTER * cols) + first;

  for (int i = threadIdx.x; i < count; i += THREADS) cp_async(&kept[i], &from[i], true);
  cp_async_commit();
  cp_async_wait<0>();  // no barrier: a thread reads only what it copied
  Partial row = no_values();
  for (int i = threadIdx.x; i < count; i += THREADS) row = include(row, kept[i]);
  row = block_reduce<THREADS>(row, Join());
  if (threadIdx.x == 0) of_block = row;
  cluster_sync();  // every block's result is there

  row = warp_reduce<CLUSTER>(*in_block(&of_block, threadIdx.x % CLUSTER), Join());
  cluster_arrive();
  for (int i = threadIdx.x; i < count; i += THREADS) to[i] = normalise(kept[i], row);
  cluster_wait();  // a block's shared memory ends with it, so none may leave while another still reads
}
