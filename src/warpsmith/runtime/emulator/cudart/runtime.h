// Our own CUDA runtime library, which `warpsmith run` links a program to, and the judge a kernel's host code.
// Kernels run on the emulator's machine.
//
// Every call is finished when it returns, whatever its stream.
#pragma once

#include <mutex>
#include <optional>

#include "launch.h"

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#define EXPORTED extern "C" __attribute__((visibility("default")))

// For a call that has nothing to do here. Its parameters differ between releases of CUDA, and are never read.
#define SUCCEEDS(name)                       \
  EXPORTED int succeeds_##name() asm(#name); \
  int succeeds_##name() { return 0; }

namespace emulator {

// programs.py hands these over in the environment, and hosted.py by a call.
struct Settings {
  int arch, sms, shared_bytes, l2_bytes;
  bool checks, counts;
  std::string name;
  std::string report_file;  // for what programs.py prints once the program has ended
  bool skips_launches = false;

  int threads_per_sm() const { return arch == 75 ? 1024 : arch == 80 || arch == 90 ? 2048 : 1536; }
};

const Settings& settings();
// Calls may come from any thread of the program, and take turns.
std::unique_lock<std::recursive_mutex> take_turn();
// Keeps an error for cudaGetLastError.
cudaError_t failure(cudaError_t error);
// The same for a mistake. A program that checks no errors would go on in silence, so the reason is printed.
cudaError_t failure(cudaError_t error, const std::string& reason);

void report(const std::string& line);
// Ends the program. A fault of its host code is reported with the calls that led to it.
[[noreturn]] void stop(const Fault& fault);
[[noreturn]] void stop_host(const std::string& deed, bool is_from_signal = false);

// Host code that runs inside Python, which a fault must not end. hosted.cpp has these.
struct Host {
  Settings settings;
  std::string report;
  std::string refusal;  // the reason for the last error
  std::optional<Fault> fault;
};
Host* host();  // null in a program
[[noreturn]] void unwind(const Fault& fault, bool is_from_signal = false);

struct Kernel {
  Module* module;
  Function* function;
  uint32_t most_dynamic_bytes;
};

Kernel* find_kernel(const void* host_function);
Region* find_symbol(const void* host_variable);

std::vector<Region*> all_allocations();
// What an address is that lies in no allocation, to follow "which".
std::string explain_address(uint64_t address);
// Lets the host find a `__device__` variable by its address.
void add_variable(Region* variable);
// Lets the device reach memory of the host's, and returns where. With `is_hidden`, host code cannot follow that.
uint64_t lend(const char* name, uint8_t* bytes, uint64_t size, bool is_hidden);
void take_back(uint64_t address);
// From now on, host code that follows a pointer to device memory is stopped.
void watch_host();
// The bytes behind a pointer to memory that the device reaches. `who` names the call, should there be too few.
uint8_t* device_bytes(const char* who, const void* pointer, size_t size, bool writes);

}  // namespace emulator
