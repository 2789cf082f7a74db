// CUTLASS for Ampere and Ada: the multi-stage pipeline, as one template.
//
// Change:  name the tiles of the block, the warp and the instruction, and CUTLASS writes the kernel.
//          float runs on the CUDA cores, and the 16-bit types on mma.sync.
// Left:    on Hopper, the same as for the pipeline that we wrote.
// nvcc: --expt-relaxed-constexpr -DNDEBUG
#include "host.cuh"
#include <cutlass/gemm/device/gemm.h>
using namespace warpsmith;

constexpr int TILE_M = 128;  // tune: 128, 256
constexpr int TILE_N = 128;  // tune: 64, 128, 256
constexpr int TILE_K = 32;   // tune: 32, 64
constexpr int STAGES = 4;    // tune: 3, 4, 5
static_assert(TILE_M * TILE_N <= 128 * 256, "the accumulators must fit in an SM's registers");

template <typename T>
constexpr Launch launch(int m, int n, int k, Gpu gpu) {
  if (gpu.arch < 80) return refuse("cp.async needs sm_80");
  if (k == 0) return refuse("K must not be 0");
  if (sizeof(T) == 4 && TILE_K != 32) return refuse("in float, a step of K is always 8");
  if (sizeof(T) == 2 && (n % 8 || k % 8)) return refuse("N and K must be multiples of 8");
  return {.shared = STAGES * (TILE_M + TILE_N) * (sizeof(T) == 2 ? 2 * TILE_K : 36)};
}

template <int M, int N, int K>
using Shape = cutlass::gemm::GemmShape<M, N, K>;
using Rows = cutlass::layout::RowMajor;

template <typename T, typename LayoutB, typename Cores, int DEPTH, typename Instruction, int VECTOR>
using GemmOn = cutlass::gemm::device::Gemm<
    Element<T>, Rows, Element<T>, LayoutB, Element<T>, Rows, float, Cores, cutlass::arch::Sm80,
    Shape<TILE_M, TILE_N, DEPTH>, Shape<64, at_most(TILE_N / 2, 64), DEPTH>, Instruction,
    cutlass::epilogue::thread::LinearCombination<Element<T>, VECTOR, float, float>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, STAGES>;

template <typename T, typename LayoutB>
struct Choice {
  using Gemm = GemmOn<T, LayoutB, cutlass::arch::OpClassTensorOp, TILE_K, Shape<16, 8, 16>, 8>;
};
template <typename LayoutB>
struct Choice<float, LayoutB> {
  using Gemm = GemmOn<float, LayoutB, cutlass::arch::OpClassSimt, 8, Shape<1, 1, 1>, 1>;
};

template <typename T, bool B_BY_COLUMNS>
cudaError_t run(const T* a, const T* b, T* c, int m, int n, int k, float alpha, float beta, cudaStream_t stream) {
  using LayoutB = std::conditional_t<B_BY_COLUMNS, cutlass::layout::ColumnMajor, Rows>;
  const int b_pitch = B_BY_COLUMNS ? k : n;
  return start<typename Choice<T, LayoutB>::Gemm>(
      {{m, n, k}, {elements(a), k}, {elements(b), b_pitch}, {elements(c), n}, {elements(c), n}, {alpha, beta}}, nullptr,
      stream);
}
