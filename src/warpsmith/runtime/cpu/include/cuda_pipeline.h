// CUDA's own names for cp.async.
#pragma once

#include "cuda_runtime.h"

__forceinline__ void __pipeline_memcpy_async(void* to, const void* from, size_t size, size_t zeros = 0) {
  emulator::copy_async(to, from, size, size - zeros);
}
__forceinline__ void __pipeline_commit() { emulator::commit_copies(); }
__forceinline__ void __pipeline_wait_prior(size_t pending) { emulator::wait_for_copies(pending); }
