// Sixteen bytes at a time
//
// Memory is slow to answer, so it is kept busy only if many bytes are on their way at once. A float4 holds four floats,
// named x, y, z and w, and moves with one instruction. Its address must be a multiple of 16, as cudaMalloc's are.
//
//   const float4 four = *reinterpret_cast<const float4*>(x + i);  // x[i] to x[i + 3]
//
// Task:  give each thread four neighbours. `count` need not be a multiple of 4.
// Limit: at most 60 global load requests
// Limit: at most 60 global store requests
// Read:  docs/learn/memory.md
// If:    "elements: 3 of" `count` is not a multiple of 4. The thread that has fewer than four left must take them one
//        by one.
// If:    "store requests" Store the four results as one float4 too.
// Hint:  A thread starts at 4 times its number, so the grid needs a quarter of the blocks. If fewer than four elements
//        are left there, it takes them one by one.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 128;

__global__ void twice(const float* x, float* out, int count) {
#if SOLUTION
  const int i = 4 * (blockIdx.x * THREADS + threadIdx.x);
  if (i + 4 <= count) {
    const float4 four = *reinterpret_cast<const float4*>(x + i);
    *reinterpret_cast<float4*>(out + i) = make_float4(2 * four.x, 2 * four.y, 2 * four.z, 2 * four.w);
  } else {
    for (int j = i; j < count; ++j) out[j] = 2 * x[j];
  }
#else
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) out[i] = 2 * x[i];  // TODO
#endif
}

void solve(const float* x, float* out, int count) {
#if SOLUTION
  const int per_block = 4 * THREADS;
#else
  const int per_block = THREADS;
#endif
  twice<<<(count + per_block - 1) / per_block, THREADS>>>(x, out, count);
}

int main() {
  const int count = 4099;
  const test::Input<float> x(count);
  const test::Output<float> out(count);
  solve(x, out, count);
  test::expect("out", out, [&](int i) { return 2 * x.at(i); });
  return test::passed();
}
