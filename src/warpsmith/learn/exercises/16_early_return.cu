// Find the bug: a guard and a barrier
//
// A barrier is for the whole block, so every thread must come to the same one. The guard that served the earlier
// kernels, which sends a thread with no element home, is wrong in a kernel whose threads work together.
//
// Task:  make this dot product right for every count.
// Read:  docs/learn/patterns.md
// Hint:  A thread with no element must stay, and put in a value that does not change the sum.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

__global__ void dot(const float* x, const float* y, float* total, int count) {
  __shared__ float partial[THREADS];
  const int t = threadIdx.x, i = blockIdx.x * THREADS + t;
#if SOLUTION
  partial[t] = i < count ? x[i] * y[i] : 0;
#else
  if (i >= count) return;
  partial[t] = x[i] * y[i];
#endif
  __syncthreads();
  for (int half = THREADS / 2; half > 0; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    __syncthreads();
  }
  if (t == 0) atomicAdd(total, partial[0]);
}

void solve(const float* x, const float* y, float* total, int count) {
  cudaMemset(total, 0, sizeof(float));
  dot<<<(count + THREADS - 1) / THREADS, THREADS>>>(x, y, total, count);
}

int main() {
  for (const int count : {512, 700}) {
    const test::Input<float> x(count), y(count);
    const test::Output<float> total(1);
    solve(x, y, total, count);
    test::expect("total", total, [&](int) { return test::sum(count, [&](int i) { return x.at(i) * y.at(i); }); });
  }
  return test::passed();
}
