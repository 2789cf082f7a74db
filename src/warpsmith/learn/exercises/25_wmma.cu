// Tensor cores
//
// A tensor core multiplies small matrices of 16-bit floats for a whole warp at once. With WMMA, the warp holds each
// 16 x 16 matrix as a fragment, spread over its lanes' registers, and all 32 lanes make each call together:
//
//   wmma::load_matrix_sync(fragment, pointer, stride);  // stride: the elements from one row to the next
//   wmma::mma_sync(sums, a_part, b_part, sums);         // sums += a_part b_part
//
// Task:  each block is one warp, and makes one 16 x 16 tile of c. Write its loop along k.
// Limit: at most 60 global load requests
// Read:  docs/learn/tensor-cores.md
// If:    "Wrong:" Each step of 16 along k needs two loads and one mma_sync. A stride is the length of a row of the
//        whole matrix.
// If:    "misaligned" A fragment covers 16 places along k, so the loop goes in steps of 16.
// Hint:  The piece of a begins at a + top * k + step, and its stride is k. That of b begins at b + step * n + left.
#include <mma.h>

#include <warpsmith/testing.cuh>
using namespace warpsmith;
namespace wmma = nvcuda::wmma;

__global__ void gemm(const half* a, const half* b, float* c, int n, int k) {
  const int top = blockIdx.y * 16, left = blockIdx.x * 16;
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a_part;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> b_part;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
  wmma::fill_fragment(sums, 0);
#if SOLUTION
  for (int step = 0; step < k; step += 16) {
    wmma::load_matrix_sync(a_part, a + top * k + step, k);
    wmma::load_matrix_sync(b_part, b + step * n + left, n);
    wmma::mma_sync(sums, a_part, b_part, sums);
  }
#else
  // TODO
#endif
  wmma::store_matrix_sync(c + top * n + left, sums, n, wmma::mem_row_major);
}

// All three sizes are multiples of 16.
void solve(const half* a, const half* b, float* c, int m, int n, int k) {
  gemm<<<dim3(n / 16, m / 16), 32>>>(a, b, c, n, k);
}

int main() {
  const int m = 32, n = 48, k = 64;
  const test::Input<half> a(m * k), b(k * n);
  const test::Output<float> c(m * n);
  solve(a, b, c, m, n, k);
  test::expect("c", c, test::product(a, b, n, k));
  return test::passed();
}
