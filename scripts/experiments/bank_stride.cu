// Each lane reads shared memory again and again, `stride` words after its neighbour.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, WORDS = 32 * 33;

constexpr Launch launch(Gpu gpu) { return {.grid = {8 * gpu.sms}, .block = {THREADS}}; }

__global__ void bank_stride(const float* x, float* out, int stride) {
  __shared__ float words[WORDS];
  for (int i = threadIdx.x; i < WORDS; i += THREADS) words[i] = x[i];
  __syncthreads();
  const volatile float* mine = &words[threadIdx.x % WARP * stride];
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < 4096; ++i) sum += *mine;
  if (sum == 12345) out[0] = sum;
}
