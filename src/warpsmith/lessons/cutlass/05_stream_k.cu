// CUTLASS for Hopper with the stream-K scheduler, which can also split K evenly or not at all.
//
// Change:  the cooperative kernel with another scheduler, and a workspace for its partial sums.
// Left:    its heuristic must guess when streaming pays.
// nvcc: --expt-relaxed-constexpr -DNDEBUG
#include "collective.cuh"
using namespace warpsmith;

constexpr int TILE_M = 128;   // tune: 128, 256
constexpr int TILE_N = 256;   // tune: 128, 256
constexpr int CLUSTER_M = 2;  // tune: 1, 2
static_assert(TILE_M * TILE_N <= 128 * 256, "two warpgroups hold the tile");

constexpr Launch launch(int m, int n, int k, Gpu gpu) {
  if (gpu.arch != 90) return refuse("wgmma needs sm_90");
  if (k == 0 || n % 8 || k % 8) return refuse("N and K must be positive multiples of 8, for TMA");
  return {};
}

template <Float16 T>
using Parts = Collective<T, cutlass::arch::Sm90, Sizes<TILE_M, TILE_N, 64>, Sizes<CLUSTER_M, 1, 1>,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                         cutlass::epilogue::TmaWarpSpecializedCooperative, cutlass::gemm::StreamKScheduler>;

// `splits` counts only for split_k. Partial sums are added in a fixed order, which is the scheduler's default.
template <Float16 T>
auto arguments_of(const T* a, const T* b, T* c, int m, int n, int k, float alpha, float beta, int decomposition,
                  int splits, int order, int swizzle) {
  auto arguments = Parts<T>::arguments(a, b, c, m, n, k, alpha, beta);
  using Mode = decltype(arguments.scheduler.decomposition_mode);
  constexpr Mode MODES[] = {Mode::Heuristic, Mode::DataParallel, Mode::SplitK, Mode::StreamK};
  arguments.scheduler.decomposition_mode = MODES[decomposition];
  arguments.scheduler.splits = MODES[decomposition] == Mode::SplitK ? splits : 1;
  set_tile_order(arguments.scheduler, order, swizzle);
  return arguments;
}

template <Float16 T>
size_t workspace_size(int m, int n, int k, int decomposition, int splits, int order, int swizzle) {
  return Parts<T>::Gemm::get_workspace_size(
      arguments_of<T>({}, {}, {}, m, n, k, 1, 0, decomposition, splits, order, swizzle));
}

// tune: decomposition = heuristic, data_parallel, split_k, stream_k; splits = 2, 3, 4, 8
// tune: order = heuristic, m, n; swizzle = 8, 1, 2, 4
template <Float16 T>
cudaError_t run(const T* a, const T* b, T* c, int m, int n, int k, float alpha, float beta, int decomposition,
                int splits, int order, int swizzle, void* workspace, cudaStream_t stream) {
  const auto arguments = arguments_of(a, b, c, m, n, k, alpha, beta, decomposition, splits, order, swizzle);
  return start<typename Parts<T>::Gemm>(arguments, workspace, stream);
}
