// What the parts of the emulated GPU share. A block runs at a time, and within it a warp at a time.
#pragma once

#include <stdint.h>

#include "emulator.h"

namespace emulator {

constexpr int LANES = 32;

// An address in the kernel's code.
using Position = uintptr_t;
#define CALLER (reinterpret_cast<Position>(__builtin_return_address(0)))

// Space, Region, Kind, Tally and Job are shared with emulator.py.
enum class Space : int32_t { global, constant_global, shared, untraced };

struct Region {
  const char* name;
  uintptr_t start, size;
  Space space;
};

enum class Kind : int32_t { global_load, global_store, shared_load, shared_store };

// What one place in the code did.
struct Tally {
  Position position;
  Kind kind;
  uint64_t requests;      // one for each time that a warp ran it
  uint64_t transactions;  // sectors of global memory, or turns of shared memory
  uint64_t fewest;        // how many the same bytes could have taken
};

struct Job {
  Index grid, block;
  int cluster;
  void** arguments;
  const Region* regions;
  int region_count;
  int counting;  // whether tallies are wanted
  // The rest is the answer. In `fault`, {0} to {2} stand for the positions.
  char fault[512];
  Position positions[3];
  const Tally* tallies;
  int tally_count;
};

// When something happened. One event is ordered before another if it is the same thread's, or if a barrier that
// both threads took lies between them.
struct Moment {
  int thread;
  uint32_t block_epoch, warp_epoch;
};

// threads.cpp
extern Moment now;
extern uintptr_t stacks_start, stacks_size;
bool is_ordered(const Moment& earlier);
const char* name_of_thread(int thread);
const char* last_barrier();  // in words, with {2} for its position
unsigned gather_at(Position position, unsigned mask, const void* mine, int size, void* all);
[[noreturn]] __attribute__((format(printf, 3, 4))) void fail(Position position, Position other, const char* format,
                                                             ...);

// memory.cpp
enum class Access { load, store, atomic, matrix_load };
void begin_launch(const Job& job);
void begin_block();
void put_aside(int rank, bool has_finished);  // the running block's shared memory and copies
void take_up(int rank);
void* in_other_block(Position position, const void* variable, int rank);
void access(Position position, const void* address, int size, Access how);

// counts.cpp
void count(Position position, Kind kind, uintptr_t address, int size, bool may_merge);
void settle_warp();
void begin_counting(bool wanted);
void report_tallies(Job& job);

}  // namespace emulator
