// x @ weight.T on Hopper's sparse tensor cores: persistent, with one thread that loads and two warpgroups.
//
// A weight's row takes half the bytes of the input's, so the tile is longer in the weight: 256 of its rows by 128 of
// the input's draw a sixth less from L2 than the other way round. In a cluster of two, the blocks take tiles one
// above the other, and each loads half of the weight's values for both.
#include <warpsmith/cluster.cuh>
#include <warpsmith/ring.cuh>
#include <warpsmith/tile_order.cuh>
#include <warpsmith/wgmma.cuh>

#include "output.cuh"
using namespace warpsmith;

constexpr int TILE_M = 128;   // tune: 16, 64, 128
constexpr int TILE_N = 256;   // tune: 128, 256
constexpr int STAGES = 3;     // tune: 2, 3, 4, 6, 8
constexpr int CLUSTER_M = 2;  // tune: 1, 2
constexpr int TILE_K = 128, BAND = 8;
constexpr int CONSUMER_WARPS = 8, THREADS = 128 + 32 * CONSUMER_WARPS;
constexpr int PARTS = TILE_N / 128;  // of 64 rows of the weight, for each warpgroup
constexpr int SHARE = TILE_N / CLUSTER_M;  // the rows of the weight that one block loads
constexpr int STAGE_BYTES = (TILE_M * 2 + TILE_N) * TILE_K + TILE_N * 16;

constexpr Launch launch(int m, int n, int slices, Gpu gpu) {
  const int units = slices * ceil_div(m, CLUSTER_M * TILE_M) * ceil_div(n, TILE_N);
  const int clusters = at_most(units, gpu.sms / CLUSTER_M);
  return {.grid = {CLUSTER_M * clusters}, .block = {THREADS}, .shared = STAGES * STAGE_BYTES + 1024};
}

template <Float16 T>
struct alignas(1024) Stage {
  T x[2][TILE_M][64];  // a box is at most 128 bytes wide
  T values[TILE_N][TILE_K / 2];
  uint32_t metadata[2][TILE_N / 16][WARP];
};

struct Work {
  int slice, top, left, first, last;  // the last two along K
};

// The weight is `height` x `depth` with its padding. `out` has a matrix for each slice of K.
template <Float16 T, typename Out, Activation ACTIVATION>
__global__ __cluster_dims__(CLUSTER_M) __launch_bounds__(THREADS, 1) void gemm_sparse(
    const __grid_constant__ TensorMap<T, TILE_M, 64> x_map, const __grid_constant__ TensorMap<T, SHARE, 64> values_map,
    const int* metadata, const T* bias, Out* out, int m, int n, int height, int depth, int slices, int slice_depth,
    float alpha) {
  auto& ring = *dynamic_shared<Ring<Stage<T>, STAGES>>();
  const int rows = ceil_div(m, CLUSTER_M * TILE_M), cols = ceil_div(n, TILE_N), units = slices * rows * cols;
  const int rank = blockIdx.x % CLUSTER_M, cluster = blockIdx.x / CLUSTER_M, clusters = gridDim.x / CLUSTER_M;
  auto locate = [&](int unit) {
    const int slice = unit / (rows * cols), first = slice * slice_depth;
    const Tile tile = tile_at<BAND>(unit % (rows * cols), rows, cols);
    const int top = (tile.row * CLUSTER_M + rank) * TILE_M;
    return Work{slice, top, tile.col * TILE_N, first, at_most(first + slice_depth, depth)};
  };
  if (threadIdx.x == 0) ring.init(CLUSTER_M * CONSUMER_WARPS);
  if constexpr (CLUSTER_M == 1) __syncthreads();  // the barriers are ready,
  else cluster_sync();                            // and so are the other block's

  unsigned position = 0;
  if (const int group = warpgroup_index(); group == 0) {  // the producer
    shrink_registers<40>();
    if (!is_elected()) return;
    for (int unit = cluster; unit < units; unit += clusters) {
      const Work work = locate(unit);
      for (int k = work.first; k < work.last; k += TILE_K, ++position) {
        Stage<T>& stage = ring.claim(position);
        T* share = stage.values[rank * SHARE];
        if constexpr (CLUSTER_M == 1) tma_load(share, values_map, work.left, k / 2, ring.full(position));
        else tma_multicast<CLUSTER_M>(share, values_map, work.left + rank * SHARE, k / 2, ring.full(position));
        for (int i = 0; i < 2; ++i) {
          tma_load(stage.x[i][0], x_map, work.top, k + 64 * i, ring.full(position));
          bulk_load(stage.metadata[i], metadata + 2 * (int64_t(k / 64 + i) * height + work.left), ring.full(position));
        }
      }
    }
    if constexpr (CLUSTER_M > 1)  // the other block's consumers arrive at our barriers, which must outlive that
      for (int i = 0; i < STAGES; ++i, ++position) ring.empty(position).wait(position / STAGES - 1);
  } else {  // the consumers
    grow_registers<232>();
    const int y = (group - 1) * 64 * PARTS, warp = threadIdx.x / WARP % 4, lane = threadIdx.x % WARP;
    for (int unit = cluster; unit < units; unit += clusters) {
      const Work work = locate(unit);
      float acc[PARTS][TILE_M / 2] = {};
      for (int k = work.first; k < work.last; k += TILE_K, ++position) {
        Stage<T>& stage = ring.await(position);
        uint32_t words[2][PARTS];
        for (int i = 0; i < 2 * PARTS; ++i)
          words[i % 2][i / 2] = stage.metadata[i % 2][y / 16 + i / 2 * 4 + warp][lane];
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2; ++i)
#pragma unroll
          for (int part = 0; part < PARTS; ++part) {
            const T *weights = &stage.values[y + 64 * part][32 * i], *inputs = stage.x[i][0];
            wgmma_sparse<T, 0>(acc[part], describe(weights), describe(inputs), words[i][part]);
            wgmma_sparse<T, 1>(acc[part], describe(weights + 16), describe(inputs + 32), words[i][part]);
          }
        wgmma_commit();
        fence_for_tma();  // it refills the metadata through another proxy than that was read by,
        __syncwarp();     // and one lane will arrive for all
        // wgmma reads its metadata from registers, which the next step replaces. The other warpgroup fills the gap.
        for (int part = 0; part < PARTS; ++part) wgmma_finish(acc[part]);
        if constexpr (CLUSTER_M == 1) ring.release(position);
        else if (lane < CLUSTER_M) ring.empty(position).arrive_in_block(lane);
      }
      const Output<T, Out, ACTIVATION> output{out + int64_t(work.slice) * m * n, bias, m, n, alpha};
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        output.write(acc[part], work.top, work.left + y + 64 * part + 16 * warp);
    }
  }
}
