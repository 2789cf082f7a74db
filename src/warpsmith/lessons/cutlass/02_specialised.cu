// CUTLASS for Hopper, warp-specialised: one producer and one consumer, and a block for each tile.
//
// Change:  the collective builder picks the TMA boxes, the swizzle, the wgmma and the number of stages.
// Left:    with one consumer, the tensor cores idle while it writes its tile.
// nvcc: --expt-relaxed-constexpr -DNDEBUG
#include "collective.cuh"
using namespace warpsmith;

constexpr int TILE_M = 128;   // tune: 64, 128
constexpr int TILE_N = 128;   // tune: 128, 256
constexpr int CLUSTER_M = 2;  // tune: 1, 2
static_assert(TILE_M * TILE_N <= 64 * 256, "one warpgroup holds the whole tile");

constexpr Launch launch(int m, int n, int k, Gpu gpu) {
  if (gpu.arch != 90) return refuse("wgmma needs sm_90");
  if (k == 0 || n % 8 || k % 8) return refuse("N and K must be positive multiples of 8, for TMA");
  return {};
}

template <Float16 T>
using Parts = Collective<T, cutlass::arch::Sm90, Sizes<TILE_M, TILE_N, 64>, Sizes<CLUSTER_M, 1, 1>,
                         cutlass::gemm::KernelTmaWarpSpecialized,
                         cutlass::epilogue::TmaWarpSpecialized>;

template <Float16 T>
cudaError_t run(const T* a, const T* b, T* c, int m, int n, int k, float alpha, float beta, cudaStream_t stream) {
  return start<typename Parts<T>::Gemm>(Parts<T>::arguments(a, b, c, m, n, k, alpha, beta), nullptr, stream);
}
