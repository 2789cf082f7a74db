// The C functions that launch.py calls.
#include <cstring>

#include "launch.h"

using namespace emulator;

namespace {

struct Buffer {
  const char* name;
  uint64_t address, size;
  uint8_t* bytes;
  int is_read_only;
};

struct Job {
  const char* kernel;
  Triple grid, block, cluster;
  uint32_t dynamic_shared_bytes, sms;
  const void* const* arguments;
  uint32_t argument_count;
  const Buffer* buffers;
  uint32_t buffer_count;
  void (*report)(const char* line, Traffic kind, const Tally* tally);  // null unless counts are wanted
  std::atomic<int> is_cancelled;
};

enum Status { SUCCEEDED, FAULTED, LACKING };

thread_local std::string message;

Status keep(const Fault& fault) {
  message = fault.message;
  return fault.is_missing ? LACKING : FAULTED;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* emulator_message() { return message.c_str(); }

Status emulator_load(const char* ptx, Module** module) try {
  *module = new Module(ptx);
  return SUCCEEDED;
} catch (const Fault& fault) {
  return keep(fault);
}

void emulator_unload(Module* module) { delete module; }

Status emulator_run(Module* module, const void* given) try {
  const Job& job = *static_cast<const Job*>(given);
  Launch launch = {module, module->find_function(job.kernel), job.grid, job.block};
  if (!launch.kernel || launch.kernel->parameters.size() != job.argument_count)
    throw Fault{text("its launch: there is no kernel %s of %u parameters", job.kernel, job.argument_count)};
  launch.cluster = job.cluster;
  launch.dynamic_shared_bytes = job.dynamic_shared_bytes;
  launch.arguments = job.arguments;
  launch.sms = job.sms;
  launch.is_cancelled = &job.is_cancelled;
  std::deque<Region> regions;
  for (const Buffer* one = job.buffers; one < job.buffers + job.buffer_count; ++one)
    launch.memory.push_back(
        &regions.emplace_back(Region{one->name, one->address, one->size, one->bytes, bool(one->is_read_only)}));
  Tallies tallies;
  launch.tallies = job.report ? &tallies : nullptr;
  run(launch);
  for (const auto& [key, tally] : tallies) job.report(module->places[key.first].c_str(), key.second, &tally);
  return SUCCEEDED;
} catch (const Fault& fault) {
  return keep(fault);
}
}
#pragma GCC visibility pop
