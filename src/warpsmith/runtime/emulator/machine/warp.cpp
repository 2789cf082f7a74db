// Runs a warp: its lanes part into paths at a branch, and join again when they reach the same instruction.
#include <algorithm>
#include <tuple>

#include "machine.h"

namespace emulator {
namespace {

constexpr int LAPS_IN_A_TURN = 1024;
constexpr int DEEPEST_CALL = 4096;

Mask true_lanes(const Row& predicate) {
  Mask mask = 0;
  for (int lane = 0; lane < LANES; ++lane) mask |= Mask(predicate[lane] & 1) << lane;
  return mask;
}

bool runs_before(const Path& one, const Path& other) {
  return std::tuple(-one.frame->depth, one.next->rank, one.next) <
         std::tuple(-other.frame->depth, other.next->rank, other.next);
}

}  // namespace

Warp::Warp(Block& block, int index)
    : grid(block.grid), worker(block.worker), block(block), index(index), checks(grid.launch.checks) {
  const uint64_t threads = grid.launch.block.volume() - index * LANES;
  present = alive = threads >= LANES ? ALL_LANES : bit(threads) - 1;
  last_global = &grid.parameters;
  last_shared = &block.arrays[0];
  paths.push_back({alive, grid.launch.kernel->code.data(), enter(*grid.launch.kernel, alive)});
}

std::shared_ptr<Frame> Warp::enter(const Function& function, Mask mask) {
  Row unset;  // a NaN in every format, so that a sum which was never set to 0 shows in the result
  std::fill_n(unset.lanes, LANES, ~uint64_t(0));
  auto entered = std::make_shared<Frame>(Frame{&function, std::vector<Row>(std::max(function.row_count, 1), unset)});
  if (frame) {
    entered->caller = paths[running].frame;
    entered->call = instruction;
    entered->local_base = (frame->local_base + frame->function->local_bytes + 127) / 128 * 128;
    entered->depth = frame->depth + 1;
    if (entered->depth > DEEPEST_CALL)
      fail(first_lane(mask), text("is %d calls deep, and overflows its stack", DEEPEST_CALL));
  }
  const size_t top = entered->local_base + function.local_bytes;
  for (const int lane : Lanes{mask})
    if (stacks[lane].size() < top) stacks[lane].resize(top, 0xff);

  for (const Preset& preset : function.presets) {
    Row& row = entered->rows[preset.row];
    uint64_t value = preset.value;
    if (preset.kind == Preset::shared) value += block.rank << RANK_SHIFT | grid.shared_offsets[preset.index];
    if (preset.kind == Preset::local) value += entered->local_base;
    if (preset.kind == Preset::call_parameter) value += LOCAL_WINDOW + entered->local_base;
    if (preset.kind == Preset::kernel_parameter) value += grid.parameters.address;
    std::fill_n(row.lanes, LANES, value);
    if (preset.kind == Preset::special)
      for (int lane = 0; lane < LANES; ++lane) row[lane] = special_register(*this, preset.index, lane);
  }
  return entered;
}

void Warp::take_turn() {
  wake();
  laps = 0;
  while (laps < LAPS_IN_A_TURN && choose()) {
    do {
      instruction = paths[running].next++;
      Mask mask = paths[running].mask;
      if (instruction->guard >= 0)
        mask &= true_lanes(rows[instruction->guard]) ^ (instruction->is_guard_negated ? ALL_LANES : 0);
      if (has_unwritten || newest_product > finished_products) follow_marks(*this, *instruction, mask);
      if (mask) instruction->run(*this, *instruction, mask);
    } while (!must_choose && (paths.size() == 1 || !paths[running].next->starts_block));
  }
  if (alive) return;
  check_stores_ended(*this);
  block.running_warps &= ~bit(index);
  if (block.running_warps) return;
  if (block.unwritten) throw *block.unwritten;
  check_visits(block);
}

// Joins the paths that have met, and picks the one to run. False if all are stalled.
bool Warp::choose() {
  for (size_t i = 0; i < paths.size(); ++i)
    for (size_t j = 0; j < i; ++j)
      if (paths[j].mask && paths[i].next == paths[j].next && paths[i].frame == paths[j].frame) {
        paths[j].is_stalled &= paths[i].is_stalled || !paths[i].mask;
        paths[j].mask |= std::exchange(paths[i].mask, 0);
      }
  std::erase_if(paths, [](const Path& path) { return !path.mask; });

  const Path* best = nullptr;
  for (const Path& path : paths)
    if (!path.is_stalled && (!best || runs_before(path, *best))) best = &path;
  if (!best) return false;
  running = best - paths.data();
  frame = best->frame.get();
  rows = frame->rows.data();
  must_choose = false;
  return true;
}

// The running path if `mask` is all of it, or else a new one that these lanes leave it for.
Path& Warp::split(Mask mask) {
  must_choose = true;
  if (paths[running].mask == mask) return paths[running];
  Path parted = paths[running];
  parted.mask = mask;
  paths[running].mask &= ~mask;
  return paths.emplace_back(std::move(parted));
}

void Warp::jump(Mask mask, const Instruction* to, std::shared_ptr<Frame> into) {
  Path& path = split(mask);
  path.next = to;
  if (into) {
    path.frame = std::move(into);
    ++laps;  // so that a turn ends even in a long recursion
    worker.progress += !path.polled && !path.polled_before;
  } else if (to <= instruction) {
    end_lap(path);
  }
}

// A lap that polled the same values as the one before is a wait, and gives way to whoever can end it.
void Warp::end_lap(Path& path) {
  ++laps;
  path.is_stalled = path.polled && path.polled == path.polled_before;
  worker.progress += !path.is_stalled;
  path.polled_before = std::exchange(path.polled, 0);
}

void Warp::note_poll(uint64_t address, uint64_t value) {
  Path& path = paths[running];
  path.polled = ((path.polled ^ address) * 0x9e3779b97f4a7c15 + value) << 1 | 1;
  path.poll = instruction;
  path.poll_address = address;
}

void Warp::stall(Mask mask) {
  Path& path = split(mask);
  path.next = instruction;
  path.is_stalled = true;
}

void Warp::wake() {
  for (Path& path : paths) path.is_stalled = false;
  must_choose |= paths.size() > 1;
}

void Warp::leave(Mask mask) {
  if (grid.cluster.volume() > 1) block.cluster.arrived.join(release(mask));
  paths[running].mask &= ~mask;
  alive &= ~mask;
  block.has_exited_threads = true;
  ++worker.progress;
  must_choose = true;
}

bool Warp::converge(Mask mask) {
  if (mask == ALL_LANES) return true;
  if (mask == alive)
    fail(first_lane(mask), "needs its whole warp here, and some lanes have left the kernel or never began");
  stall(mask);
  return false;
}

Mask Warp::arrive(Mask mask) {
  const Mask fresh = mask & ~(waiting | dismissed);
  for (const int lane : Lanes{fresh}) arrivals[lane] = {instruction, frame, 0};
  waiting |= fresh;
  return fresh;
}

void Warp::dismiss(Mask mask) {
  waiting &= ~mask;
  dismissed |= mask;
  wake();
}

void Warp::await(Mask mask) {
  dismissed &= ~mask;
  if (mask & waiting) stall(mask & waiting);
}

void Warp::set(int row, Mask mask, const Row& values) {
  if (mask == ALL_LANES) rows[row] = values;
  else
    for (const int lane : Lanes{mask}) rows[row][lane] = values[lane];
}

}  // namespace emulator
