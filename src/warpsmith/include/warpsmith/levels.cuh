// Launches a lesson's kernel from C++, as its own `launch` function says.
#pragma once

#include <cuda.h>

#include <initializer_list>
#include <warpsmith/runtime.cuh>
#include <warpsmith/tma.cuh>

namespace warpsmith {

// The levels, by the names that the lessons have. Each op has some of them.
enum class Level {
  best,  // for this GPU and this problem
  naive,
  coalesced, shared, tile_1d, tile_2d, vector, warp_tiles, double_buffer,
  wmma, wmma_tiles, wmma_buffered, cp_async, mma, pipeline,
  tma_wgmma, specialised, persistent, pingpong, cluster, stream_k,
  grid_stride, float4, scalar, tiled, padded,
  shuffles, online, two_pass, welford, registers,
  tensor_cores,
};

// Each source file has its own copy of what follows, since each may be compiled for other GPUs.
namespace detail {
namespace {

using Refusal = const char*;  // null once the kernel is launched

template <Level>
constexpr bool NO_SUCH_LEVEL = false;

// The host cannot tell sm_90 from sm_90a, so this kernel tells it, through its launch bounds.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
__global__ __launch_bounds__(64) void probe() {}
#else
__global__ __launch_bounds__(32) void probe() {}
#endif

// The current GPU, as far as this file was compiled for it.
inline Gpu this_gpu() {
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, probe), "finding code for this GPU");
  const int arch = compiled.ptxVersion == 90 && compiled.maxThreadsPerBlock != 64 ? 89 : compiled.ptxVersion;
  return {arch, fact(cudaDevAttrMultiProcessorCount), fact(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

// Throws unless the lessons can index this tensor with int, and move it in vectors. Returns whether it is empty.
inline bool is_empty(const char* name, const void* pointer, std::initializer_list<int> sizes) {
  double count = 1;
  for (int size : sizes) {
    if (size < 0) throw Refused(std::string(name) + " has a negative size");
    count *= size;
  }
  if (count >= 1 << 30) throw Refused(std::string(name) + " has 2^30 elements or more");
  if (count > 0 && (!pointer || reinterpret_cast<uintptr_t>(pointer) % 16))
    throw Refused(std::string(name) + " must start on 16 bytes, and not be null");
  return count == 0;
}

inline void require(const char* op, Refusal refusal) {
  if (refusal) throw Refused(std::string(op) + " is refused: " + refusal);
}

// Becomes whichever tensor map the kernel takes of it.
struct Matrix {
  const void* start;
  int rows, cols;

  template <typename T, int ROWS, int COLS>
  operator TensorMap<T, ROWS, COLS>() const {
    static const auto encode = [] {
      void* function;
      check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0), "finding TMA");
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    TensorMap<T, ROWS, COLS> map;
    const cuuint64_t sizes[] = {cuuint64_t(cols), cuuint64_t(rows)}, pitch = cols * sizeof(T);
    const cuuint32_t box[] = {COLS, ROWS}, steps[] = {1, 1};
    if (encode(reinterpret_cast<CUtensorMap*>(&map),
               sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
               const_cast<void*>(start), sizes, &pitch, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
      throw Error(cudaErrorInvalidValue, "describing a matrix to TMA");
    // Drivers up to CUDA 13.1 may set bit 85 for a tensor under 128 KiB, where it must be clear.
    if (int driver; rows * pitch < 128 * 1024 && !cudaDriverGetVersion(&driver) && driver <= 13010)
      map.opaque[1] &= ~(uint64_t(1) << 21);
    return map;
  }
};

// Becomes a pointer to what `launch` asked for. The stream's allocator frees it once the kernel has run.
class Workspace {
 public:
  Workspace(const Launch& launch, cudaStream_t stream) : stream_(stream) {
    if (launch.refusal || !launch.workspace) return;
    check(cudaMallocAsync(&memory_, launch.workspace, stream), "allocating a workspace");
    if (const cudaError_t error = launch.zeroed ? cudaMemsetAsync(memory_, 0, launch.zeroed, stream) : cudaSuccess) {
      cudaFreeAsync(memory_, stream);
      check(error, "clearing a workspace");
    }
  }
  Workspace(const Workspace&) = delete;
  ~Workspace() {
    if (memory_) cudaFreeAsync(memory_, stream_);
  }
  template <typename T>
  operator T*() const {
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  cudaStream_t stream_;
};

template <typename... Parameters, typename... Arguments>
Refusal start(void (*kernel)(Parameters...), const Launch& launch, const Gpu& gpu, cudaStream_t stream,
              const Arguments&... arguments) {
  if (launch.refusal) return launch.refusal;
  if (launch.grid.y > 65535 || launch.grid.z > 65535) return "its grid would be taller than CUDA allows";
  if (launch.shared > gpu.shared) return "it needs more shared memory than this GPU has";
  if (launch.shared > 32 * 1024) {  // always to the most, so that no thread lowers it under another
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kernel), "asking about a kernel");
    const int most = gpu.shared - int(compiled.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "granting shared memory");
  }
  const cudaLaunchConfig_t config = {dim3(launch.grid.x, launch.grid.y, launch.grid.z),
                                     dim3(launch.block.x, launch.block.y, launch.block.z), size_t(launch.shared),
                                     stream};
  check(cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...), "launching a kernel");
  return nullptr;
}

}  // namespace
}  // namespace detail
}  // namespace warpsmith
