// A matrix product
//
// In c = a b, which is called a GEMM, the element at (row, col) is the dot product of that row of a and that column of
// b. The simplest kernel gives each element a thread. Lay a warp along a row of c. Its lanes then all want the same
// element of a, which is one sector, and 32 neighbours of b, which are four.
//
// Task:  write the kernel. a is m x k, b is k x n and c is m x n, all row-major and of any size.
// Limit: at most 12,000 global load sectors
// Read:  docs/learn/cuda-cores.md
// If:    "reads memory that nothing wrote" c holds nothing yet, so it cannot be added to. Sum in a variable that starts
//        at 0, and store that.
// Hint:  Take col from x and row from y. Sum a[row * k + i] * b[i * n + col] over i in a variable, and store it once.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

__global__ void gemm(const float* a, const float* b, float* c, int m, int n, int k) {
#if SOLUTION
  const int col = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = blockIdx.y * blockDim.y + threadIdx.y;
  if (row >= m || col >= n) return;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + col];
  c[row * n + col] = sum;
#else
  // TODO
#endif
}

void solve(const float* a, const float* b, float* c, int m, int n, int k) {
  gemm<<<dim3((n + 31) / 32, (m + 7) / 8), dim3(32, 8)>>>(a, b, c, m, n, k);
}

int main() {
  const int m = 35, n = 72, k = 19;
  const test::Input<float> a(m * k), b(k * n);
  const test::Output<float> c(m * n);
  solve(a, b, c, m, n, k);
  test::expect("c", c, test::product(a, b, n, k));
  return test::passed();
}
