// A grid of any size
//
// A thread need not stop after one element. In a grid-stride loop it starts at its number in the grid, and moves on by
// the number of threads in the grid, gridDim.x * blockDim.x. The grid's size is then yours to choose, whatever the
// size of the data, and neighbouring threads still take neighbouring elements.
//
// Task:  make the kernel cover the whole array with the 4 blocks that it is given.
// Limit: at most 4 blocks in a launch
// Limit: at most 1,400 global load sectors
// Read:  docs/learn/memory.md
// If:    "sectors" Each element should be loaded once, so a thread must step over the whole grid.
// Hint:  Turn the `if` into a `for` that adds gridDim.x * blockDim.x to i.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

__global__ void scale(const float* x, float* out, float factor, int count) {
#if SOLUTION
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) out[i] = factor * x[i];
#else
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = factor * x[i];  // TODO
#endif
}

void solve(const float* x, float* out, float factor, int count) { scale<<<4, 256>>>(x, out, factor, count); }

int main() {
  for (const int count : {10000, 100}) {
    const test::Input<float> x(count);
    const test::Output<float> out(count);
    solve(x, out, 3, count);
    test::expect("out", out, [&](int i) { return 3 * x.at(i); });
  }
  return test::passed();
}
