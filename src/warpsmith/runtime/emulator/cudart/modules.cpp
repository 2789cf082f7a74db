// The calls by which nvcc's host code hands over its PTX, and names its kernels and variables.
#include <cstring>

#include "runtime.h"

using namespace emulator;

namespace {

struct Wrapper {
  int magic, version;
  const char* fatbin;
};

struct FatbinHeader {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes;
};

struct EntryHeader {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t bytes;
};

constexpr int PTX_KIND = 1;

std::string ptx_in(const char* fatbin) {
  const auto* header = reinterpret_cast<const FatbinHeader*>(fatbin);
  const char* next = fatbin + header->header_bytes;
  for (const char* end = next + header->bytes; next < end;) {
    const auto* entry = reinterpret_cast<const EntryHeader*>(next);
    next += entry->header_bytes;
    if (entry->kind == PTX_KIND) return std::string(next, strnlen(next, entry->bytes));
    next += entry->bytes;
  }
  return "";
}

// They are filled in before main, and used after it.
auto& kernels() {
  static auto& all = *new std::map<const void*, Kernel>;
  return all;
}

auto& symbols() {
  static auto& all = *new std::map<const void*, Region*>;
  return all;
}

Region* add_symbol(Module* module, const void* host_variable, const char* name) {
  Region* variable = module->find_variable(name);
  if (!variable) return nullptr;
  add_variable(variable);
  symbols()[variable->bytes] = variable;  // which is all that the host has of a managed one
  return symbols()[host_variable] = variable;
}

}  // namespace

Kernel* emulator::find_kernel(const void* host_function) {
  const auto found = kernels().find(host_function);
  return found == kernels().end() || !found->second.function ? nullptr : &found->second;
}

Region* emulator::find_symbol(const void* host_variable) {
  const auto found = symbols().find(host_variable);
  return found == symbols().end() ? nullptr : found->second;
}

EXPORTED Module* __cudaRegisterFatBinary(const Wrapper* wrapper) try {
  return new Module(ptx_in(wrapper->fatbin));
} catch (const Fault& fault) {
  if (!host()) stop(fault);
  host()->fault = fault;  // an exception cannot leave the loader
  return new Module("");
}

EXPORTED void __cudaRegisterFunction(Module* module, const void* host_function, char*, const char* name) {
  kernels()[host_function] = {module, module->find_function(name), 0};
}

EXPORTED void __cudaRegisterVar(Module* module, const void* host_variable, char*, const char* name) {
  add_symbol(module, host_variable, name);
}

EXPORTED void __cudaRegisterManagedVar(Module* module, void** host_pointer, char*, const char* name) {
  if (Region* variable = add_symbol(module, host_pointer, name)) *host_pointer = variable->bytes;
}

EXPORTED char __cudaInitModule(Module*) { return 1; }

EXPORTED cudaError_t __cudaGetKernel(const void** kernel, const void* host_function) {
  *kernel = host_function;
  return cudaSuccess;
}

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
