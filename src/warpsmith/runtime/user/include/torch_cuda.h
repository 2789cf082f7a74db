// PyTorch's CUDA API, as far as extensions commonly use it, for one that runs in the emulator on CPU tensors.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define C10_CUDA_CHECK(call)                                                    \
  do {                                                                          \
    const cudaError_t status_ = (call);                                         \
    TORCH_CHECK(status_ == cudaSuccess, "CUDA: ", cudaGetErrorString(status_)); \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define TORCH_CUDABLAS_CHECK(call) TORCH_CHECK((call) == CUBLAS_STATUS_SUCCESS, "cuBLAS failed")

namespace c10::cuda {

struct CUDAStream {
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return nullptr; }
  void synchronize() const {}
};

// There is one device and one stream, so it has nothing to change.
struct CUDAGuard {
  template <typename... Any>
  explicit CUDAGuard(const Any&...) {}
};
using OptionalCUDAGuard = CUDAGuard;
using CUDAStreamGuard = CUDAGuard;

inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline DeviceIndex current_device() { return 0; }

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline cudaDeviceProp* getDeviceProperties(int) {
  static cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  return &properties;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }

inline cublasHandle_t getCurrentCUDABlasHandle() {
  static cublasHandle_t handle = nullptr;
  if (!handle) cublasCreate(&handle);
  return handle;
}

}  // namespace at::cuda
