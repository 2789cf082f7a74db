// Find the bug: the copies
//
// CUDA's functions take void pointers, so the compiler cannot tell the host's from the device's, or floats from bytes.
// New device memory holds whatever was there before, which is often zeros or the last run's answer. So a wrong copy
// can seem to work. The emulator remembers which bytes were written.
//
// Task:  the kernel is right. Mend the two bugs in the host code.
// Read:  docs/learn/host.md
// If:    "nothing wrote" Look at the first thread that finds no value. How many bytes come before its element, and how
//        many were copied?
// If:    "Wrong:" The kernel's results are on the device, and the last copy must bring all of them back to `values`.
// Hint:  cudaMemcpy counts bytes, and takes the target before the source, as memcpy does.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

__global__ void negate(float* values) { values[threadIdx.x] = -values[threadIdx.x]; }

// `values` points to the host's memory.
void solve(float* values, int count) {
  float* on_device;
  cudaMalloc(&on_device, count * sizeof(float));
#if SOLUTION
  cudaMemcpy(on_device, values, count * sizeof(float), cudaMemcpyHostToDevice);
  negate<<<1, count>>>(on_device);
  cudaMemcpy(values, on_device, count * sizeof(float), cudaMemcpyDeviceToHost);
#else
  cudaMemcpy(on_device, values, count, cudaMemcpyHostToDevice);
  negate<<<1, count>>>(on_device);
  cudaMemcpy(on_device, values, count * sizeof(float), cudaMemcpyDeviceToHost);
#endif
  cudaFree(on_device);
}

int main() {
  const std::vector<float> before = test::numbers<float>(128);
  std::vector<float> values = before;
  solve(values.data(), 128);
  test::expect("values", values, [&](int i) { return -before[i]; });
  return test::passed();
}
