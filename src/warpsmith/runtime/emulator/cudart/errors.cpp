// The last error, and the names of those that this library returns.
#include <utility>

#include "runtime.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

struct Description {
  cudaError_t error;
  const char *name, *words;
};

const Description& describe(cudaError_t error) {
#define NAMED(error) error, #error
  static const Description all[] = {
      {NAMED(cudaErrorUnknown), "unknown error"},
      {NAMED(cudaSuccess), "no error"},
      {NAMED(cudaErrorInvalidValue), "invalid argument"},
      {NAMED(cudaErrorMemoryAllocation), "out of memory"},
      {NAMED(cudaErrorInvalidConfiguration), "invalid configuration argument"},
      {NAMED(cudaErrorInvalidPitchValue), "invalid pitch argument"},
      {NAMED(cudaErrorInvalidSymbol), "invalid device symbol"},
      {NAMED(cudaErrorMissingConfiguration), "__global__ function call is not configured"},
      {NAMED(cudaErrorInvalidDeviceFunction), "invalid device function"},
      {NAMED(cudaErrorInvalidDevice), "invalid device ordinal"},
      {NAMED(cudaErrorInvalidResourceHandle), "invalid resource handle"},
      {NAMED(cudaErrorNotReady), "device not ready"},
      {NAMED(cudaErrorHostMemoryAlreadyRegistered), "the memory range is already mapped"},
      {NAMED(cudaErrorCooperativeLaunchTooLarge), "too many blocks in cooperative launch"},
      {NAMED(cudaErrorInvalidClusterSize), "invalid cluster size"},
      {NAMED(cudaErrorNotSupported), "operation not supported"},
  };
  for (const Description& one : all)
    if (one.error == error) return one;
  return all[0];
}

}  // namespace

cudaError_t emulator::failure(cudaError_t error) { return last_error = error; }

cudaError_t emulator::failure(cudaError_t error, const std::string& reason) {
  if (host()) host()->refusal = reason;
  note(reason);
  return failure(error);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return describe(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error).words; }
