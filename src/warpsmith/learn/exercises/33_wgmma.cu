// wgmma: four warps, one product
//
// On Hopper a warpgroup of four warps multiplies tiles straight from shared memory. wgmma takes a descriptor of each
// tile, adds a 64 x 16 piece of a times a 16 x 128 piece of b to the sums, and runs on while the warps go on:
//
//   wgmma_fence();                   // before the first, since the warps have touched the sums
//   wgmma<half>(sums, of_a, of_b);   // as many as you like
//   wgmma_commit();                  // they make one group
//   wgmma_finish(sums);              // waits for it. Only then may the sums be read.
//
// Task:  TMA has brought the tiles. Multiply them, 16 places along k at a time. The descriptors of the pieces that
//        begin at place i are describe(&stage.a[0][i]) and describe(stage.b[0][i], sizeof(stage.b[0])).
// Limit: at most 0 shared load requests
// Limit: at most 0 global load requests
// Read:  docs/learn/hopper.md
// If:    "Wrong:" TILE_K is 64, and one wgmma covers 16 of it. Each needs the descriptors of its own pieces.
// If:    "out of bounds" One wgmma covers 16 places along k, so i goes in steps of 16, and stays below TILE_K.
// Hint:  One fence, a loop of four wgmma for i = 0, 16, 32 and 48, one commit, and one finish.
#include <cuda.h>

#include <warpsmith/tma.cuh>
#include <warpsmith/wgmma.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int M = 64, N = 128, TILE_K = 64;
using Map = TensorMap<half, 64, 64>;

struct alignas(1024) Stage {
  half a[M][TILE_K];
  half b[N / 64][TILE_K][64];  // a swizzled box is at most 128 bytes wide
};

// One warpgroup.
__global__ void gemm(const __grid_constant__ Map a_map, const __grid_constant__ Map b_map, float* c) {
  __shared__ Stage stage;
  __shared__ Barrier landed;
  if (threadIdx.x == 0) {
    landed.init(1);
    landed.expect(sizeof(stage));
    tma_load(stage.a[0], a_map, 0, 0, landed);
    for (int j = 0; j < N / 64; ++j) tma_load(stage.b[j][0], b_map, 0, 64 * j, landed);
  }
  __syncthreads();  // the barrier is ready
  landed.wait(0);

  float sums[N / 2] = {};
#if SOLUTION
  wgmma_fence();
  for (int i = 0; i < TILE_K; i += 16)
    wgmma<half>(sums, describe(&stage.a[0][i]), describe(stage.b[0][i], sizeof(stage.b[0])));
  wgmma_commit();
  wgmma_finish(sums);
#else
  // TODO
#endif

  // Each warp has 16 rows, and each 8 columns of those are laid out as for mma.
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

void solve(const half* a, const half* b, float* c) {
  gemm<<<1, WARPGROUP>>>(map_of(a, M, TILE_K), map_of(b, TILE_K, N), c);
}

int main() {
  const test::Input<half> a(64 * 64), b(64 * 128);
  const test::Output<float> c(64 * 128);
  solve(a, b, c);
  test::expect("c", c, test::product(a, b, 128, 64));
  return test::passed();
}
