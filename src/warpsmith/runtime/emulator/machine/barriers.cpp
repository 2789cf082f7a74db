// The barriers of a block and of a cluster, and fences.
#include "machine.h"

namespace emulator {
namespace {

enum Kind { SYNC, ARRIVE, COUNT, AND, OR };

// The operands are a reduction's result, the barrier, perhaps a count of threads, and a reduction's predicate.
bool has_count(const Instruction& instruction) {
  return instruction.operands.size() == (instruction.mode >= COUNT ? 4 : 2);
}

// The whole warp has come, and now counts as one arrival.
void enter(Warp& warp, const Instruction& instruction, NamedBarrier& barrier) {
  // `option` says that it is `.aligned`, as __syncthreads is: all threads must run the very same one.
  const Instruction* first = barrier.instruction;
  if (warp.checks && first && instruction.option && !has_count(instruction) && first->place != instruction.place)
    warp.fail_at(first->place, first_lane(warp.alive),
                 "misses this barrier, and waits at " + warp.grid.line(instruction.place) + " instead");
  barrier.instruction = &instruction;
  ++barrier.arrived;
  warp.at_barrier = 0;
  for (const int lane : Lanes{instruction.mode >= COUNT ? warp.alive : 0}) {
    const Warp::Arrival& own = warp.arrivals[lane];
    const size_t last = own.instruction->operands.size() - 1;
    barrier.votes += (own.in(last, lane) & 1) ^ own.instruction->operands[last].is_negated;
    ++barrier.voters;
  }
  if (instruction.mode == ARRIVE) {
    barrier.clock.join(warp.release(warp.alive));
    warp.dismiss(warp.alive);
  } else {
    barrier.waiting |= bit(warp.index);
  }
}

void count_those_that_left(Block& block, NamedBarrier& barrier, Place place) {
  for (Warp& warp : block.warps) {
    const Mask left = warp.present & ~warp.alive;
    if (left && !block.grid.launch.lets_threads_leave)
      warp.fail_at(place, first_lane(left), "has left the kernel, and misses this barrier");
    if (left) barrier.clock.join(warp.release(left));
  }
}

void open(Block& block, NamedBarrier& barrier) {
  synchronise_warps(block, barrier.waiting, barrier.clock);
  for (const int index : Lanes{barrier.waiting}) {
    Warp& warp = block.warps[index];
    for (const int lane : Lanes{barrier.voters ? warp.alive : 0}) {
      const int mode = warp.arrivals[lane].instruction->mode;
      if (mode < COUNT) continue;
      warp.arrivals[lane].in(0, lane) = mode == COUNT ? barrier.votes
                                        : mode == AND ? barrier.votes == barrier.voters
                                                      : barrier.votes > 0;
    }
    warp.dismiss(warp.alive);
  }
  block.last_barrier = barrier.instruction->place;
  barrier = {};
}

void named_barrier(Warp& warp, const Instruction& instruction, Mask mask) {
  const int lane = first_lane(mask);
  const uint32_t number = warp.in(instruction.has_result)[lane];
  if (number >= NAMED_BARRIERS) warp.fail(lane, text("names barrier %u, and a block has %d", number, NAMED_BARRIERS));
  Block& block = warp.block;
  NamedBarrier& barrier = block.barriers[number];
  warp.at_barrier |= warp.arrive(mask);
  if (warp.at_barrier == warp.alive) enter(warp, instruction, barrier);

  const int threads = has_count(instruction) ? int(warp.in(instruction.has_result + 1)[lane])
                                             : std::popcount(block.running_warps) * LANES;
  if (barrier.arrived && barrier.arrived * LANES >= threads) {
    if (warp.checks && block.has_exited_threads && !has_count(instruction))
      count_those_that_left(block, barrier, instruction.place);
    open(block, barrier);
  }
  warp.await(mask);
}

// `mode` says that it is relaxed.
void cluster_arrive(Warp& warp, const Instruction& instruction, Mask mask) {
  Clock& arrived = warp.block.cluster.arrived;
  if (!instruction.mode) arrived.join(warp.release(mask));
  for (const int lane : Lanes{instruction.mode ? mask : 0}) arrived.join(warp.fenced[lane]);
  warp.cluster_arrived |= mask;
  ++warp.worker.progress;
}

// Threads that have left the kernel count as having arrived.
void open_if_complete(Cluster& cluster) {
  for (const Block& block : cluster.blocks)
    for (const Warp& warp : block.warps)
      if (warp.alive & ~warp.cluster_arrived) return;
  for (Block& block : cluster.blocks)
    for (Warp& warp : block.warps) warp.cluster_passed = std::exchange(warp.cluster_arrived, 0);
  cluster.passed = cluster.arrived;
  cluster.has_synchronised = true;
}

void cluster_wait(Warp& warp, const Instruction&, Mask mask) {
  if (mask & ~warp.cluster_passed) open_if_complete(warp.block.cluster);
  if (mask & ~warp.cluster_passed) return warp.stall(mask);
  warp.cluster_passed &= ~mask;
  warp.acquire(mask, warp.block.cluster.passed);
}

void fence(Warp& warp, const Instruction&, Mask mask) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const Clock clock = warp.release(mask);
  for (const int lane : Lanes{mask}) warp.fenced[lane] = clock;
}

void fence_proxy(Warp& warp, const Instruction&, Mask mask) { warp.fence_proxy(mask); }

}  // namespace

Handler decode_barrier(Opcode& opcode, Instruction& instruction) {
  const std::string_view name = opcode.name;
  instruction.has_result = false;
  if (name == "fence" || name == "membar") {
    const bool is_async = opcode.take("proxy") && opcode.take_one({"async", "async::generic"}) >= 0;
    opcode = Opcode(name);
    return is_async ? fence_proxy : fence;
  }
  if (name != "bar" && name != "barrier") return nullptr;
  instruction.option = opcode.take("aligned") || name == "bar";
  if (opcode.take("cluster")) {
    instruction.mode = opcode.take_one({"relaxed", "release", "acquire"}) == 0;
    return opcode.take_one({"arrive", "wait"}) == 0 ? cluster_arrive : cluster_wait;
  }
  opcode.take("cta");
  opcode.take_type();
  instruction.has_result = opcode.take("red");
  instruction.mode = opcode.take_one({"sync", "arrive", "popc", "and", "or"});
  return instruction.mode >= 0 ? named_barrier : nullptr;
}

}  // namespace emulator
