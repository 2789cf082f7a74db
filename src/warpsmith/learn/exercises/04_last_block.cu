// Find the bug: the last block
//
// Sizes are seldom multiples of a block, and a grid has only whole blocks. This program is right for 1024 elements and
// wrong for 1000. A GPU often says nothing about such a mistake. The emulator names the line and the thread.
//
// Task:  make it right for every count. The first mend will uncover a second bug.
// Read:  docs/learn/host.md
// Hint:  Round the number of blocks up: (count + THREADS - 1) / THREADS. The last block then has threads with no
//        element, and they must do nothing.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

__global__ void add(const float* x, const float* y, float* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
#if SOLUTION
  if (i < count) out[i] = x[i] + y[i];
#else
  out[i] = x[i] + y[i];
#endif
}

void solve(const float* x, const float* y, float* out, int count) {
#if SOLUTION
  const int blocks = (count + THREADS - 1) / THREADS;
#else
  const int blocks = count / THREADS;
#endif
  add<<<blocks, THREADS>>>(x, y, out, count);
}

int main() {
  for (const int count : {1024, 1000, 1}) {
    const test::Input<float> x(count), y(count);
    const test::Output<float> out(count);
    solve(x, y, out, count);
    test::expect("out", out, [&](int i) { return x.at(i) + y.at(i); });
  }
  return test::passed();
}
