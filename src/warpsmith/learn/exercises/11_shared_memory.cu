// Find the bug: shared memory
//
// An array marked __shared__ is fast memory on the chip. Each block has its own, and all its threads see it, so they
// can hand values to each other. But warps run in no fixed order. If one may read a place before another has written
// it, the two race. __syncthreads() is a barrier: no thread goes past it until the whole block has come.
//
// Task:  this kernel reverses each run of THREADS elements. On a GPU it would often be right. Make it always right.
// Read:  docs/learn/memory.md
// If:    "races on shared" A thread may read its element of `run` before the other thread has written it. Nothing holds
//        it back yet.
// Hint:  A thread reads what another wrote. The barrier goes between that write and that read.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 128;

__global__ void reverse(const float* x, float* out) {
  __shared__ float run[THREADS];
  const int i = blockIdx.x * THREADS + threadIdx.x;
  run[threadIdx.x] = x[i];
#if SOLUTION
  __syncthreads();  // the whole run is there
#endif
  out[i] = run[THREADS - 1 - threadIdx.x];
}

void solve(const float* x, float* out, int count) { reverse<<<count / THREADS, THREADS>>>(x, out); }

int main() {
  const test::Input<float> x(512);
  const test::Output<float> out(512);
  solve(x, out, 512);
  test::expect("out", out, [&](int i) { return x.at(i / 128 * 128 + 127 - i % 128); });
  return test::passed();
}
