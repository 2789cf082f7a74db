// Coalescing
//
// A block's threads run in warps of 32, with threadIdx.x changing fastest, and a thread's place in its warp is its
// lane. A warp's load is one request, which global memory serves in sectors of 32 bytes. If the lanes read 32
// neighbouring floats, that is 4 sectors. If each reads from a different row, it is 32, and most of each is wasted.
//
// Task:  the results are right, but the kernel moves eight times the sectors that it needs. Mend that.
//        `warpsmith learn --html page.html` draws which lane touches which sector.
// Limit: at most 1,024 global load sectors
// Limit: at most 1,024 global store sectors
// Read:  docs/learn/coalescing.md
// Hint:  Let x count the columns and y the rows, in the kernel and in the grid.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

__global__ void relu(const float* x, float* out, int rows, int cols) {
#if SOLUTION
  const int row = blockIdx.y * blockDim.y + threadIdx.y;
  const int col = blockIdx.x * blockDim.x + threadIdx.x;
#else
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  const int col = blockIdx.y * blockDim.y + threadIdx.y;
#endif
  if (row >= rows || col >= cols) return;
  out[row * cols + col] = fmaxf(x[row * cols + col], 0);
}

// rows and cols are multiples of 32.
void solve(const float* x, float* out, int rows, int cols) {
#if SOLUTION
  relu<<<dim3(cols / 32, rows / 8), dim3(32, 8)>>>(x, out, rows, cols);
#else
  relu<<<dim3(rows / 32, cols / 8), dim3(32, 8)>>>(x, out, rows, cols);
#endif
}

int main() {
  const int rows = 64, cols = 128;
  const test::Input<float> x(rows * cols, -9, 99);
  const test::Output<float> out(rows * cols);
  solve(x, out, rows, cols);
  test::expect("out", out, [&](int i) { return fmax(x.at(i), 0); });
  return test::passed();
}
