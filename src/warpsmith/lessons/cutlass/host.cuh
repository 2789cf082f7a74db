// What every CUTLASS GEMM does on the host.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/numeric_types.h>

#include <type_traits>
#include <warpsmith/launch.cuh>

// CUTLASS has its own 16-bit types, with the same bits as CUDA's.
template <typename T>
using Element = std::conditional_t<warpsmith::same<T, half>, cutlass::half_t,
                                   std::conditional_t<warpsmith::same<T, float>, float, cutlass::bfloat16_t>>;

template <typename T>
Element<T>* elements(const T* pointer) {
  return reinterpret_cast<Element<T>*>(const_cast<T*>(pointer));
}

template <typename Gemm>
cudaError_t start(const typename Gemm::Arguments& arguments, void* workspace, cudaStream_t stream) {
  if (Gemm::can_implement(arguments) != cutlass::Status::kSuccess) return cudaErrorNotSupported;
  return Gemm()(arguments, workspace, stream) == cutlass::Status::kSuccess ? cudaSuccess : cudaErrorLaunchFailure;
}
