// Sees every access before it happens: is it in bounds and aligned, and does it race on shared memory?
#include <string.h>

#include <deque>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

struct Event {
  Moment moment;  // of block epoch 0 if there was none
  Position position;
  bool atomic;
};

// The history of one byte of shared memory. Threads run in order, so of the reads that a later write could race
// with, it is enough to keep the first.
struct Shadow {
  Event write, read;
  Position pending_copy;
};

struct Memory : Region {
  std::vector<Shadow> shadows;
};

struct Copy {
  void* to;
  char data[16];
  int size, group;
  Position position;
};

struct Copies {
  std::deque<Copy> in_flight;
  int committed = 0;
};

// A block of the cluster that is not running. The others reach its shared memory here, and no race is looked for:
// those before them in turn have run ahead and those after have not begun, so a missing barrier shows in the values.
struct Aside {
  std::vector<std::vector<char>> contents;  // of each memory
  std::vector<std::vector<Shadow>> shadows;
  std::vector<Copies> copies;
  bool is_running;
};

std::vector<Memory> memories;
std::vector<Copies> copies;  // of each thread
std::vector<Aside> asides;

const char* verb(Access how) { return how == Access::store ? "writes" : how == Access::atomic ? "updates" : "reads"; }

Memory& locate(Position position, uintptr_t address, int size, Access how) {
  for (Memory& memory : memories)
    if (address >= memory.start && address + size <= memory.start + memory.size) return memory;

  const Memory* nearest = nullptr;
  uintptr_t least = uintptr_t(1) << 32;
  for (const Memory& memory : memories) {
    const uintptr_t gap = address < memory.start ? memory.start - address : address + size - memory.start - memory.size;
    if (memory.space != Space::untraced && gap < least) nearest = &memory, least = gap;
  }
  if (!nearest) fail(position, 0, "%s out of bounds: address %#lx is in no array", verb(how), address);
  fail(position, 0, "%s out of bounds: %d bytes at byte %ld of %s, which has %lu", verb(how), size,
       address - nearest->start, nearest->name, nearest->size);
}

void check_races(Position position, Memory& memory, uintptr_t offset, int size, Access how) {
  const bool writes = how == Access::store || how == Access::atomic;
  const Event event{now, position, how == Access::atomic};
  for (uintptr_t i = offset; i < offset + size; ++i) {
    Shadow& shadow = memory.shadows[i];
    auto race = [&](const Event& other, const char* does) {
      fail(position, other.position, "races on shared memory: it %s byte %lu of %s, which %s %s at {1}, and either "
           "may come first: %s", verb(how), i, memory.name, name_of_thread(other.moment.thread), does, last_barrier());
    };
    if (shadow.pending_copy)
      fail(position, shadow.pending_copy, "races on shared memory: it %s byte %lu of %s, and nobody has waited for "
           "the cp.async to it at {1}", verb(how), i, memory.name);
    if (!is_ordered(shadow.write.moment) && !(event.atomic && shadow.write.atomic)) race(shadow.write, "writes");
    if (writes && !is_ordered(shadow.read.moment)) race(shadow.read, "reads");
    if (writes) shadow.write = event;
    else if (is_ordered(shadow.read.moment)) shadow.read = event;
  }
}

Memory& check(Position position, uintptr_t address, int size, int alignment, Access how) {
  Memory& memory = locate(position, address, size, how);
  if (memory.space == Space::untraced) return memory;
  const uintptr_t offset = address - memory.start;
  if (address % alignment)
    fail(position, 0, "%s a misaligned address: %d bytes at byte %lu of %s", verb(how), size, offset, memory.name);
  if (memory.space == Space::constant_global && (how == Access::store || how == Access::atomic))
    fail(position, 0, "writes to %s, which is const", memory.name);
  if (memory.space == Space::shared) check_races(position, memory, offset, size, how);
  return memory;
}

// A structure that is not one aligned word. A GPU would move it in pieces.
void access_range(Position position, const char* address, size_t size, Access how) {
  const int piece = size % 4 == 0 && reinterpret_cast<uintptr_t>(address) % 4 == 0 ? 4 : 1;
  for (size_t i = 0; i < size; i += piece) access(position, address + i, piece, how);
}

}  // namespace

void begin_launch(const Job& job) {
  memories.clear();
  for (int i = 0; i < job.region_count; ++i) {
    const Region& region = job.regions[i];
    memories.push_back({region, std::vector<Shadow>(region.space == Space::shared ? region.size : 0)});
  }
  copies.assign(job.block.x * job.block.y * job.block.z, {});

  asides.assign(job.cluster > 1 ? job.cluster : 0, {{}, {}, copies});
  for (Aside& aside : asides)
    for (int i = 0; i < job.region_count; ++i) {
      const Memory memory = memories[i];
      aside.contents.emplace_back(memory.shadows.size());
      aside.shadows.push_back(memory.shadows);
      const auto start = reinterpret_cast<uintptr_t>(aside.contents.back().data());
      if (start) memories.push_back({{memory.name, start, memory.size, Space::untraced}});
    }
}

void put_aside(int rank, bool has_finished) {
  if (asides.empty()) return;
  Aside& aside = asides[rank];
  for (size_t i = 0; i < aside.contents.size(); ++i) {
    memcpy(aside.contents[i].data(), reinterpret_cast<void*>(memories[i].start), aside.contents[i].size());
    aside.shadows[i].swap(memories[i].shadows);
  }
  aside.copies.swap(copies);
  aside.is_running = !has_finished;
}

void take_up(int rank) {
  Aside& aside = asides[rank];
  for (size_t i = 0; i < aside.contents.size(); ++i) {
    memcpy(reinterpret_cast<void*>(memories[i].start), aside.contents[i].data(), aside.contents[i].size());
    aside.shadows[i].swap(memories[i].shadows);
  }
  aside.copies.swap(copies);
}

void* in_other_block(Position position, const void* variable, int rank) {
  const auto address = reinterpret_cast<uintptr_t>(variable);
  const Memory& memory = locate(position, address, 1, Access::load);
  if (memory.space != Space::shared) fail(position, 0, "looks in another block for %s, which is not shared", memory.name);
  if (!asides[rank].is_running)
    fail(position, 0, "reaches the shared memory of block %d of its cluster, which may not have begun or may have "
         "ended: a barrier of the cluster is missing", rank);
  return asides[rank].contents[&memory - memories.data()].data() + (address - memory.start);
}

void begin_block() {
  for (Memory& memory : memories)
    if (memory.space == Space::shared) {
      memset(reinterpret_cast<void*>(memory.start), 0xff, memory.size);  // NaN, in every format
      for (Shadow& shadow : memory.shadows) shadow.pending_copy = 0;
    }
  for (Copies& own : copies) own.in_flight.clear();
}

void access(Position position, const void* pointer, int size, Access how) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address - stacks_start < stacks_size) return;  // a local variable, which a GPU would keep in a register
  const Space space = check(position, address, size, size, how).space;
  const bool loads = how == Access::load || how == Access::matrix_load;
  if (space == Space::shared)
    count(position, loads ? Kind::shared_load : Kind::shared_store, address, size, how == Access::load);
  else if (space != Space::untraced)
    count(position, loads ? Kind::global_load : Kind::global_store, address, size, false);
}

void atomic(const void* address, int size) { access(CALLER, address, size, Access::atomic); }

// The bytes are read now, and land only at the wait. Until then nobody may touch their place.
void copy_async(void* to, const void* from, int size, int valid_size) {
  const auto source = reinterpret_cast<uintptr_t>(from), target = reinterpret_cast<uintptr_t>(to);
  if (size != 4 && size != 8 && size != 16) fail(CALLER, 0, "gives cp.async %d bytes, not 4, 8 or 16", size);
  Copies& own = copies[now.thread];
  Copy copy{to, {}, size, own.committed, CALLER};
  if (valid_size) {
    if (check(CALLER, source, valid_size, size, Access::load).space == Space::shared)
      fail(CALLER, 0, "gives cp.async a source that is not in global memory");
    memcpy(copy.data, from, valid_size);
  }
  count(CALLER, Kind::global_load, source, valid_size, false);
  Memory& memory = check(CALLER, target, size, size, Access::store);
  if (memory.space != Space::shared) fail(CALLER, 0, "gives cp.async a target that is not in shared memory");
  count(CALLER, Kind::shared_store, target, size, false);
  for (int i = 0; i < size; ++i) memory.shadows[target - memory.start + i].pending_copy = CALLER;
  own.in_flight.push_back(copy);
}

void commit_copies() { ++copies[now.thread].committed; }

void wait_for_copies(int pending) {
  Copies& own = copies[now.thread];
  for (; !own.in_flight.empty() && own.in_flight[0].group < own.committed - pending; own.in_flight.pop_front()) {
    const Copy& copy = own.in_flight[0];
    const auto target = reinterpret_cast<uintptr_t>(copy.to);
    Memory& memory = locate(copy.position, target, copy.size, Access::store);
    for (int i = 0; i < copy.size; ++i) memory.shadows[target - memory.start + i] = {{now, copy.position}};
    memcpy(copy.to, copy.data, copy.size);
  }
}

#define HOOKS(size)                                                                                   \
  void __tsan_read##size(void* address) { access(CALLER, address, size, Access::load); }              \
  void __tsan_write##size(void* address) { access(CALLER, address, size, Access::store); }

extern "C" {
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(char* address, size_t size) { access_range(CALLER, address, size, Access::load); }
void __tsan_write_range(char* address, size_t size) { access_range(CALLER, address, size, Access::store); }
void __tsan_init() {}
void __ubsan_handle_divrem_overflow() { fail(CALLER, 0, "divides an integer by zero"); }
}

}  // namespace emulator
