// Runs each CUDA thread as a fiber. One runs until it must wait for its warp or its block, and then the next does.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

#include "machine.h"

extern "C" {
emulator::Index threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) char emulator_dynamic_shared[512 * 1024];  // twice what any GPU has, to catch overruns
void emulator_entry(void** arguments);  // toolchain.py appends it to the kernel's source
}

namespace emulator {

Moment now;
uintptr_t stacks_start, stacks_size;

namespace {

constexpr int STACK_BYTES = 256 * 1024, MOST_GATHERED = 128;

enum class State { ready, at_warp_barrier, at_block_barrier, finished };

struct Thread {
  Index index;
  bool started;
  jmp_buf context;
  State state;
  Position position;  // of the barrier that it waits at
  unsigned mask;
  int predicate, size;
  const void* offered;
};

Job* job;
std::vector<Thread> threads;              // of the running block
std::vector<std::vector<Thread>> parked;  // of each block of the cluster, while it does not run
int rank;
bool for_cluster;  // whether the barrier that the block waits at is the cluster's
jmp_buf scheduler, abandon;
int votes;
Position passed;  // the block's last barrier
// A lane comes after what another did before these warp epochs. Epochs only grow, so no warp need reset them.
uint32_t all_met, met[LANES][LANES];
unsigned gathered_lanes;
char gathered[LANES * MOST_GATHERED];

void wait(State state, Position position) {
  Thread& thread = threads[now.thread];
  thread.state = state, thread.position = position;
  if (!_setjmp(thread.context)) _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {  // once for each block
    emulator_entry(job->arguments);
    wait(State::finished, 0);
  }
}

// A context is made only once, since switching to one costs a system call and _longjmp does not.
void resume(int number) {
  Thread& thread = threads[number];
  now.thread = number, threadIdx = thread.index;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = reinterpret_cast<char*>(stacks_start) + (rank * threads.size() + number) * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

unsigned lanes_in(int first, State state) {
  unsigned lanes = 0;
  for (int i = 0; i < LANES && first + i < int(threads.size()); ++i)
    lanes |= unsigned(threads[first + i].state == state) << i;
  return lanes;
}

unsigned live_lanes_of(int first) {
  const int count = threads.size() - first;
  return (count >= LANES ? ~0u : (1u << count) - 1) & ~lanes_in(first, State::finished);
}

// The lanes of `group` meet, and so each comes after all that any of them came after.
void join(unsigned group, unsigned live) {
  ++now.warp_epoch;
  if (group == live) return void(all_met = now.warp_epoch);
  for (int other = 0; other < LANES; ++other) {
    uint32_t latest = group >> other & 1 ? now.warp_epoch : 0;
    for (unsigned rest = group; rest; rest &= rest - 1) latest = std::max(latest, met[__builtin_ctz(rest)][other]);
    for (unsigned rest = group; rest; rest &= rest - 1) met[__builtin_ctz(rest)][other] = latest;
  }
}

// Frees one group of lanes that all wait for each other, and returns it.
unsigned release_lanes(int first) {
  const unsigned waiting = lanes_in(first, State::at_warp_barrier), live = live_lanes_of(first);
  if (!waiting) return 0;
  for (unsigned rest = waiting; rest; rest &= rest - 1) {
    const Thread& leader = threads[first + __builtin_ctz(rest)];
    const unsigned group = leader.mask & live;
    bool agree = !(group & ~waiting);
    for (int i = 0; i < LANES && agree; ++i)
      agree = !(group >> i & 1) || (threads[first + i].mask == leader.mask && threads[first + i].size == leader.size);
    if (!agree) continue;
    for (int i = 0; i < LANES; ++i)
      if (group >> i & 1 && leader.size) memcpy(gathered + i * leader.size, threads[first + i].offered, leader.size);
    join(group, live);
    return gathered_lanes = group;
  }
  now.thread = first + __builtin_ctz(waiting);
  fail(threads[now.thread].position, 0, "waits for lanes %#x of its warp, and some of them never come",
       threads[now.thread].mask);
}

// Until each of its lanes has finished, or waits for the block.
void run_warp(int first) {
  for (unsigned lanes = lanes_in(first, State::ready); lanes; lanes = release_lanes(first))
    for (unsigned rest = lanes; rest; rest &= rest - 1) resume(first + __builtin_ctz(rest));
  settle_warp();
}

// Frees the block from its barrier. Returns false if it has finished instead.
bool release_block() {
  int waiter = 0;
  while (waiter < int(threads.size()) && threads[waiter].state == State::finished) ++waiter;
  if (waiter == int(threads.size())) return false;
  const Position barrier = threads[waiter].position;
  votes = 0, passed = barrier;
  for (Thread& thread : threads) {
    now.thread = &thread - threads.data();
    if (thread.state == State::finished) fail(barrier, 0, "has left the kernel, and misses this barrier");
    if (thread.position != barrier) fail(barrier, thread.position, "misses this barrier, and waits at {1} instead");
    votes += thread.predicate != 0;
  }
  return true;
}

// Returns false once it has finished, and true when it waits for its cluster.
bool run_block() {
  for (for_cluster = false; !for_cluster;) {
    ++now.block_epoch;
    for (Thread& thread : threads) thread.state = State::ready;
    for (int first = 0; first < int(threads.size()); first += LANES) run_warp(first);
    if (!release_block()) return false;
  }
  return true;
}

void run_cluster(unsigned first_block) {
  passed = 0;
  for (bool begins = true, waits = true; waits; begins = false)
    for (rank = 0; rank < job->cluster; ++rank) {
      blockIdx.x = first_block + rank;
      threads.swap(parked[rank]);
      if (begins) begin_block();
      else if (job->cluster > 1) take_up(rank);
      const bool also_waits = run_block();
      if (rank && also_waits != waits) fail(passed, 0, "does not take as many barriers of the cluster as block 0 of it");
      put_aside(rank, !(waits = also_waits));
      threads.swap(parked[rank]);
    }
}

void run_grid() {
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (unsigned first = 0; first < gridDim.x; first += job->cluster) run_cluster(first);
}

}  // namespace

int lane() { return now.thread % LANES; }
unsigned live_lanes() { return live_lanes_of(now.thread - lane()); }

int sync_block(int predicate, Vote vote) {
  threads[now.thread].predicate = predicate;
  wait(State::at_block_barrier, CALLER);
  return vote == Vote::all ? votes == int(threads.size()) : vote == Vote::any ? votes > 0 : votes;
}

void sync_cluster() {
  for_cluster = true;
  wait(State::at_block_barrier, CALLER);
}

int cluster_rank() { return rank; }

void* in_block(const void* variable, int other) {
  if (other < 0 || other >= job->cluster) fail(CALLER, 0, "names block %d of a cluster of %d", other, job->cluster);
  return other == rank ? const_cast<void*>(variable) : in_other_block(CALLER, variable, other);
}

unsigned gather_at(Position position, unsigned mask, const void* mine, int size, void* all) {
  if (!(mask >> lane() & 1)) fail(position, 0, "is not among the lanes %#x that it names", mask);
  if (size > MOST_GATHERED) fail(position, 0, "shuffles %d bytes at once", size);
  Thread& thread = threads[now.thread];
  thread.mask = mask, thread.offered = mine, thread.size = size;
  wait(State::at_warp_barrier, position);
  if (size) memcpy(all, gathered, LANES * size);
  return gathered_lanes;
}

unsigned gather(unsigned mask, const void* mine, int size, void* all) {
  return gather_at(CALLER, mask, mine, size, all);
}

bool is_ordered(const Moment& earlier) {
  if (earlier.block_epoch != now.block_epoch || earlier.thread == now.thread) return true;
  return earlier.thread / LANES == now.thread / LANES &&
         earlier.warp_epoch < std::max(all_met, met[lane()][earlier.thread % LANES]);
}

const char* last_barrier() {
  return passed ? "a barrier is missing after the one at {2}"
                : "a barrier is missing, and the block has passed none yet";
}

const char* name_of_thread(int thread) {
  static char name[48];
  const Index index = threads[thread].index;
  snprintf(name, sizeof(name), "thread (%u, %u, %u)", index.x, index.y, index.z);
  return name;
}

void fail(Position position, Position other, const char* format, ...) {
  char what[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof(what), format, arguments);
  va_end(arguments);
  snprintf(job->fault, sizeof(job->fault), "{0}: %s of block (%u, %u, %u) %s", name_of_thread(now.thread),
           blockIdx.x, blockIdx.y, blockIdx.z, what);
  job->positions[0] = position, job->positions[1] = other, job->positions[2] = passed;
  _longjmp(abandon, 1);
}

void trap(const char* reason) { fail(CALLER, 0, "%s", reason); }

// Returns false if there is no memory for the stacks.
extern "C" __attribute__((visibility("default"))) bool emulator_run(Job* given) {
  job = given, gridDim = job->grid, blockDim = job->block, now = {}, all_met = 0;
  memset(met, 0, sizeof(met));
  threads.clear();
  for (unsigned z = 0; z < blockDim.z; ++z)
    for (unsigned y = 0; y < blockDim.y; ++y)
      for (unsigned x = 0; x < blockDim.x; ++x) threads.push_back({{x, y, z}});
  parked.assign(job->cluster, threads);
  stacks_size = job->cluster * threads.size() * STACK_BYTES;
  void* stacks = mmap(nullptr, stacks_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) return false;
  stacks_start = reinterpret_cast<uintptr_t>(stacks);

  begin_launch(*job);
  begin_counting(job->counting);
  if (!_setjmp(abandon)) run_grid();
  report_tallies(*job);
  munmap(reinterpret_cast<void*>(stacks_start), stacks_size);
  return true;
}

}  // namespace emulator
