// The C functions that hosted.py calls, to run a kernel's host code inside Python.
#include <setjmp.h>
#include <signal.h>

#include <stdexcept>
#include <utility>

#include "runtime.h"

using namespace emulator;

namespace {

Host* attached = nullptr;
thread_local sigjmp_buf* way_out = nullptr;

// Valid until the next call.
const char* handed_over(std::string words) {
  static std::string kept;
  return (kept = std::move(words)).c_str();
}

}  // namespace

Host* emulator::host() { return attached; }

// The fault is kept, so host code that catches the exception hides nothing.
void emulator::unwind(const Fault& fault, bool is_from_signal) {
  if (!attached->fault) attached->fault = fault;
  if (is_from_signal && way_out) siglongjmp(*way_out, 1);
  throw std::runtime_error(fault.message);
}

EXPORTED void hosted_begin(const char* name, int arch, int sms, int shared_bytes, int l2_bytes, bool counts,
                           bool skips_launches) {
  static Host& only = *new Host;
  only = {{arch, sms, shared_bytes, l2_bytes, true, counts, name, "", skips_launches}};
  attached = &only;
  cudaGetLastError();
}

EXPORTED uint64_t hosted_lend(const char* name, uint8_t* bytes, uint64_t size, bool is_hidden) {
  return lend(name, bytes, size, is_hidden);
}

EXPORTED void hosted_take_back(uint64_t address) { take_back(address); }

// Returns what the function does, or null after a fault.
EXPORTED const char* hosted_call(const char* (*function)(void**), void** arguments) {
  struct sigaction before;
  sigaction(SIGSEGV, nullptr, &before);
  watch_host();
  sigjmp_buf here;
  way_out = &here;
  const char* volatile result = nullptr;
  try {
    if (!sigsetjmp(here, 1)) result = function(arguments);
  } catch (const std::exception& error) {
    if (!attached->fault) attached->fault = Fault{text("it threw an exception: %s", error.what())};
  }
  way_out = nullptr;
  sigaction(SIGSEGV, &before, nullptr);
  return result;
}

EXPORTED const char* hosted_report() { return handed_over(attached->report); }

EXPORTED const char* hosted_fault(bool* is_missing) {
  *is_missing = attached->fault && attached->fault->is_missing;
  return attached->fault ? handed_over(attached->fault->message) : nullptr;
}

// Why a call failed, if one did.
EXPORTED const char* hosted_refusal() { return handed_over(attached->refusal); }
