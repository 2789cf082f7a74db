// A producer and its consumers
//
// The fastest kernels give warps different jobs. A producer only fetches tiles, into a ring of stages, and consumers
// only multiply them. Each stage has two mbarriers: `full` tells the consumers that its bytes have landed, and `empty`
// tells the producer that they are done with it. So loads run ahead of products, and the block never stops as a whole.
//
//   Stage& stage = ring.claim(step);  // the producer waits until it is empty, and expects its bytes at ring.full(step)
//   Stage& stage = ring.await(step);  // a consumer waits until it is full
//   ring.release(step);               // a consumer's warp will read it no more
//
// Task:  write the producer's loop, with the copies of the last exercise: tma_load(to, map, row, col, barrier) fetches
//        the box whose corner is at (row, col). And the consumers have forgotten something.
// Limit: at most 0 shared load requests
// Limit: at most 0 global load requests
// Read:  docs/learn/hopper.md
// If:    "for phase 0 of an mbarrier, which lacks 4 of 4" The producer waits for a stage to be empty, and no consumer
//        has said that it is.
// If:    "Wrong:" tma_load takes the box's row, and then its column. k runs along the columns of a, and down the rows
//        of b.
// Hint:  At each step, a's box is at row 0 and column step * TILE_K, and b's two boxes are at row step * TILE_K. The
//        consumers must release a stage once their wgmma has finished with it.
#include <cuda.h>

#include <warpsmith/ring.cuh>
#include <warpsmith/wgmma.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int M = 64, N = 128, TILE_K = 64;
using Map = TensorMap<half, 64, 64>;

struct alignas(1024) Stage {
  half a[M][TILE_K];
  half b[N / 64][TILE_K][64];  // a swizzled box is at most 128 bytes wide
};

using Stages = Ring<Stage, 2>;

// One warpgroup of consumers, and then one warp for the producer.
__global__ void gemm(const __grid_constant__ Map a_map, const __grid_constant__ Map b_map, float* c, int steps) {
  Stages& ring = *dynamic_shared<Stages>();
  if (threadIdx.x == 0) ring.init(WARPGROUP / WARP);
  __syncthreads();  // the barriers are ready

  if (threadIdx.x >= WARPGROUP) {
    if (threadIdx.x > WARPGROUP) return;  // one thread is enough
#if SOLUTION
    for (int step = 0; step < steps; ++step) {
      Stage& stage = ring.claim(step);
      tma_load(stage.a[0], a_map, 0, step * TILE_K, ring.full(step));
      for (int j = 0; j < N / 64; ++j) tma_load(stage.b[j][0], b_map, step * TILE_K, 64 * j, ring.full(step));
    }
#else
    // TODO: claim a stage for each step, and start its three copies.
#endif
    return;
  }

  float sums[N / 2] = {};
  for (int step = 0; step < steps; ++step) {
    Stage& stage = ring.await(step);
    wgmma_fence();
    for (int i = 0; i < TILE_K; i += 16)
      wgmma<half>(sums, describe(&stage.a[0][i]), describe(stage.b[0][i], sizeof(stage.b[0])));
    wgmma_commit();
    wgmma_finish(sums);
#if SOLUTION
    ring.release(step);
#endif
  }
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4, col = lane % 4 * 2;
  for (int i = 0; i < N / 2; ++i) c[(row + i / 2 % 2 * 8) * N + i / 4 * 8 + col + i % 2] = sums[i];
}

// Boxes of 64 x 64, in the swizzle that wgmma reads.
Map map_of(const half* matrix, unsigned rows, unsigned cols) {
  const cuuint64_t sizes[2] = {cols, rows}, pitch = cols * sizeof(half);
  const cuuint32_t box[2] = {64, 64}, steps[2] = {1, 1};
  Map map;
  if (cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2,
                             const_cast<half*>(matrix), sizes, &pitch, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    printf("The tensor map was refused.\n");
    exit(1);
  }
  return map;
}

// k is a multiple of TILE_K. A block that needs over 48 KiB of shared memory must ask for it, and name it at launch.
void solve(const half* a, const half* b, float* c, int k) {
  cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Stages));
  gemm<<<1, WARPGROUP + WARP, sizeof(Stages)>>>(map_of(a, M, k), map_of(b, k, N), c, k / TILE_K);
}

int main() {
  const int k = 320;
  const test::Input<half> a(64 * k, 1, 9), b(k * 128, 1, 9);
  const test::Output<float> c(64 * 128);
  solve(a, b, c, k);
  test::expect("c", c, test::product(a, b, 128, k));
  return test::passed();
}
