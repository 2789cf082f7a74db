// Many blocks
//
// A block has at most 1024 threads, and runs on one of the GPU's multiprocessors. To do more, and to use them all, a
// launch starts a grid of many blocks. threadIdx.x begins at 0 again in each. blockIdx.x says which block a thread is
// in, and blockDim.x how many threads a block has.
//
// Task:  add the arrays with blocks of THREADS threads. `count` is a multiple of THREADS.
// Read:  docs/learn/host.md
// If:    "races on" Threads of different blocks have the same i, since threadIdx.x begins at 0 in each block.
// Hint:  The blocks before this one have blockIdx.x * blockDim.x threads in all. The grid needs count / THREADS blocks.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

__global__ void add(const float* x, const float* y, float* out) {
#if SOLUTION
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
#else
  const int i = threadIdx.x;  // TODO: this thread's number in the whole grid.
#endif
  out[i] = x[i] + y[i];
}

void solve(const float* x, const float* y, float* out, int count) {
#if SOLUTION
  add<<<count / THREADS, THREADS>>>(x, y, out);
#else
  add<<<1, count>>>(x, y, out);  // TODO
#endif
}

int main() {
  for (const int count : {4096, 1280}) {
    const test::Input<float> x(count), y(count);
    const test::Output<float> out(count);
    solve(x, y, out, count);
    test::expect("out", out, [&](int i) { return x.at(i) + y.at(i); });
  }
  return test::passed();
}
