// Find the bug: lost updates
//
// `*total += value` is a load, an addition and a store. If two threads both load before either stores, one value is
// lost. No barrier can help, since __syncthreads() holds only one block. atomicAdd(pointer, value) does all three steps
// as one, which no other thread can come between.
//
// Task:  make the sum right. There are two bugs, and only one is in the kernel.
// Read:  docs/learn/patterns.md
// If:    "nothing wrote" atomicAdd adds to whatever is there, and nothing has set the total yet.
// If:    "host code touches" `total` is in device memory. The host clears that with cudaMemset(pointer, 0, bytes).
// Hint:  Add with atomicAdd. And a sum must start from zero: cudaMemset(pointer, 0, bytes) clears device memory.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

__global__ void sum(const float* x, float* total, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
#if SOLUTION
  if (i < count) atomicAdd(total, x[i]);
#else
  if (i < count) *total += x[i];
#endif
}

void solve(const float* x, float* total, int count) {
#if SOLUTION
  cudaMemset(total, 0, sizeof(float));
#endif
  sum<<<(count + THREADS - 1) / THREADS, THREADS>>>(x, total, count);
}

int main() {
  const int count = 1000;
  const test::Input<float> x(count);
  const test::Output<float> total(1);
  solve(x, total, count);
  test::expect("total", total, [&](int) { return test::sum(count, [&](int i) { return x.at(i); }); });
  return test::passed();
}
