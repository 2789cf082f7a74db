// Dependent launch: the next layer loads its weights while this one is still at work.
//
// Bottleneck: the bus idled between two kernels, though only x depends on the layer before, and the weights do not.
// Change:     each kernel lets the next start at once, loads its weights, and only then waits for the one before.
// Left:       a block holds only what fits in its registers, and a real layer has a norm, attention and a gate between
//             its products. The library fuses those into five or six launches.
#include "chain.cuh"
using namespace warpsmith;

__global__ __launch_bounds__(THREADS) void layer(const half* weight, const half* x, half* y) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();  // the next kernel may start once every block has come this far
#endif
  const int row = blockIdx.x * ROWS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  Eight weights[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) weights[i] = load_eight(weight + row * WIDTH + (i * WARP + lane) * 8);

#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();  // the kernel before has ended: x is whole, and nothing reads y any more
#endif
  float sum = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) sum += dot(weights[i], load_eight(x + (i * WARP + lane) * 8));  // x is in a cache
  for (int distance = WARP / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (lane == 0) y[row] = activation(sum);
}

// The first layer launches in the ordinary way, since the work before it may have written any of the weights.
void launch(const half* weight, const half* x, half* y, bool is_first) {
  static const bool is_supported = [] {
    cudaFuncAttributes compiled;
    test::check(cudaFuncGetAttributes(&compiled, layer));
    return compiled.ptxVersion >= 90;  // code for an older GPU has no wait in it
  }();
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {WIDTH / ROWS, THREADS};
  config.attrs = &early;
  config.numAttrs = is_supported && !is_first ? 1 : 0;
  test::check(cudaLaunchKernelEx(&config, layer, weight, x, y));
}

int main(int words, char** arguments) { return run_chain(words > 1 ? atoi(arguments[1]) : 2, launch); }
