// Lays out a launch, and gives its warps their turns.
#include <algorithm>
#include <cfenv>
#include <mutex>
#include <optional>
#include <thread>

#include "machine.h"
#include "progress.h"
#include "reader.h"

namespace emulator {
namespace {

constexpr uint32_t FIRST_SHARED_OFFSET = 1024, ADDRESSABLE_SHARED_BYTES = 256 * 1024, WIDEST_GAP = 16 * 1024;
constexpr uint64_t RESIDENT_THREADS = 132 * 2048;  // as many as an H100 holds at once
constexpr uint64_t IDLE_TURNS_TO_BEGIN_MORE = 1 << 10, IDLE_TURNS_TO_GIVE_UP = 1 << 19;

// What the cores share.
struct Board {
  Progress progress;
  std::atomic<uint64_t> begun = 0, ended = 0;
  std::atomic<int> busy = 0;  // cores that have clusters to run, and are not stuck
  std::atomic<bool> has_failed = false;
  std::mutex lock = {};
  std::optional<Fault> fault = {};
};

// Runs one cluster at a time, and more beside it only while those that it has wait for others.
class Scheduler {
 public:
  Scheduler(Grid& grid, Board& board)
      : grid(grid), board(board), total(grid.launch.grid.volume() / grid.cluster.volume()) {}

  void run() {
    fenv_t environment;
    fegetenv(&environment);
    fesetenv(FE_DFL_ENV);
    try {
      while (!board.has_failed && (!clusters.empty() || begin_cluster())) run_round();
    } catch (const Fault& fault) {
      stop(fault);
    } catch (const std::bad_alloc&) {
      stop({"the emulator has run out of memory: try a smaller problem", true});
    }
    fesetenv(&environment);
    if (!is_stuck) --board.busy;
    if (!grid.launch.tallies) return;
    const std::lock_guard held(board.lock);
    for (const auto& [key, tally] : worker.tallies) (*grid.launch.tallies)[key].add(tally);
  }

 private:
  void stop(const Fault& fault) {
    if (!board.has_failed.exchange(true)) board.fault = fault;
  }

  bool begin_cluster() {
    const uint64_t threads = (clusters.size() + 1) * grid.cluster.volume() * grid.launch.block.volume();
    if (board.begun >= total || threads > RESIDENT_THREADS) return false;
    const uint64_t index = board.begun++;
    if (index >= total) return false;
    const Triple &blocks = grid.launch.grid, &sides = grid.cluster;
    const Triple corner = coordinates(index, {blocks.x / sides.x, blocks.y / sides.y, blocks.z / sides.z});
    Cluster& cluster = *clusters.emplace_back(std::make_unique<Cluster>());
    for (uint32_t rank = 0; rank < sides.volume(); ++rank) {
      const Triple within = coordinates(rank, sides);
      const uint32_t row = (corner.z * sides.z + within.z) * blocks.y + corner.y * sides.y + within.y;
      cluster.blocks.emplace_back(grid, worker, cluster, row * blocks.x + corner.x * sides.x + within.x, rank);
    }
    return true;
  }

  void run_round() {
    const uint64_t before = worker.progress;
    for (std::unique_ptr<Cluster>& cluster : clusters) {
      bool is_running = false;
      for (Block& block : cluster->blocks) {
        for (const int warp : Lanes{block.running_warps}) block.warps[warp].take_turn();
        idle_turns += std::popcount(block.running_warps);
        is_running |= block.running_warps != 0;
      }
      if (!is_running) end_cluster(cluster);
    }
    std::erase(clusters, nullptr);
    if (grid.launch.is_cancelled && *grid.launch.is_cancelled) throw Fault{"its launch: it was cancelled"};
    report_progress();
    if (worker.progress == before) return stand_idle();
    idle_turns = 0;
    if (is_stuck) ++board.busy;
    is_stuck = false;
  }

  void end_cluster(std::unique_ptr<Cluster>& cluster) {
    cluster = nullptr;
    ++board.ended;
  }

  void report_progress() {
    const std::unique_lock held(board.lock, std::try_to_lock);
    const Cluster* running = clusters.empty() ? nullptr : clusters[0].get();
    if (held) board.progress.update(std::min<uint64_t>(board.begun, total), board.ended, running);
  }

  void stand_idle() {
    if (idle_turns < IDLE_TURNS_TO_BEGIN_MORE) return;
    const size_t before = clusters.size();
    while (clusters.size() < 2 * before && begin_cluster()) continue;
    if (clusters.size() > before) idle_turns = 0;
    if (idle_turns < IDLE_TURNS_TO_GIVE_UP) return;
    // Another core may yet write what this one waits for, so all must be stuck for a while.
    if (is_stuck && was_everyone_stuck && !board.busy) report_deadlock(clusters);
    if (!is_stuck) --board.busy;
    is_stuck = true;
    was_everyone_stuck = !board.busy;
    idle_turns = 0;
  }

  Grid& grid;
  Board& board;
  const uint64_t total;
  Worker worker;
  std::vector<std::unique_ptr<Cluster>> clusters;
  uint64_t idle_turns = 0;
  bool is_stuck = false, was_everyone_stuck = false;
};

// The arrays lie as far apart as the address space allows, so that an overrun of one does not land in the next.
void lay_out_shared_memory(Grid& grid) {
  Module& module = *grid.launch.module;
  const std::vector<int> used = module.prepare(*grid.launch.kernel);
  uint32_t needed = FIRST_SHARED_OFFSET + grid.launch.dynamic_shared_bytes + 1024;
  for (const int index : used) needed += round_up(module.shared[index].size, 128) + module.shared[index].alignment;
  const uint32_t spare = ADDRESSABLE_SHARED_BYTES - std::min(needed, ADDRESSABLE_SHARED_BYTES);
  const uint32_t gap = std::min<uint32_t>(WIDEST_GAP, spare / (used.size() + 1)) / 128 * 128;

  grid.shared_offsets.resize(module.shared.size());
  uint32_t offset = FIRST_SHARED_OFFSET;
  for (const int index : used) {
    const SharedVariable& variable = module.shared[index];
    if (variable.is_dynamic) continue;
    offset = grid.shared_offsets[index] = round_up(offset, std::max(variable.alignment, 128u));
    grid.arrays.push_back({variable.name, offset, variable.size, variable.is_reserved});
    offset += variable.size + gap;
  }
  offset = round_up(offset, 1024);
  for (const int index : used)
    if (module.shared[index].is_dynamic) grid.shared_offsets[index] = offset;
  grid.arrays.push_back({"dynamic shared memory", offset, grid.launch.dynamic_shared_bytes});
  grid.shared_bytes = offset + grid.launch.dynamic_shared_bytes;
}

void check_geometry(const Launch& launch, Triple cluster) {
  const Function& kernel = *launch.kernel;
  const uint64_t threads = launch.block.volume();
  if (kernel.most_threads.x && threads > kernel.most_threads.volume())
    throw Fault{text("its launch: a block has %lu threads, and __launch_bounds__ allows %lu", threads,
                     kernel.most_threads.volume())};
  if (kernel.required_threads.x && threads != kernel.required_threads.volume())
    throw Fault{text("its launch: a block has %lu threads, and the kernel was compiled for %lu", threads,
                     kernel.required_threads.volume())};
  for (int axis = 0; axis < 3; ++axis)
    if (launch.grid[axis] % cluster[axis])
      throw Fault{text("its launch: it has a grid of %u blocks along %c, which is no multiple of its cluster's %u",
                       launch.grid[axis], 'x' + axis, cluster[axis])};
}

}  // namespace

Grid::Grid(const Launch& launch)
    : launch(launch),
      is_library(launch.kernel->name.starts_with("_ZN6thrust") || launch.kernel->name.starts_with("_ZN3cub")),
      memory(launch.memory) {
  cluster = launch.cluster.x ? launch.cluster : launch.kernel->cluster.x ? launch.kernel->cluster : Triple{1, 1, 1};
  check_geometry(launch, cluster);
  lay_out_shared_memory(*this);

  parameter_bytes.resize(launch.kernel->parameter_bytes);
  uint8_t* first = parameter_bytes.data();
  const void* const* argument = launch.arguments;
  for (const Parameter& parameter : launch.kernel->parameters)
    memcpy(first + parameter.offset, *argument++, parameter.size);
  // PTX may hold a parameter's address in 32 bits. No program has memory as low as this.
  parameters = {"the kernel's parameters", 1 << 21, launch.kernel->parameter_bytes, first, true};
  barrier = {"the grid's barrier", uint64_t(barrier_words), sizeof(barrier_words), (uint8_t*)barrier_words};
  parameters.margin = barrier.margin = 0;

  memory.push_back(&parameters);
  memory.push_back(&barrier);
  for (Region& variable : launch.module->variables) memory.push_back(&variable);
  std::ranges::sort(memory, {}, &Region::address);
}

Grid::~Grid() {
  for (Region* region : memory) region->shadow = nullptr;
}

Block::Block(Grid& grid, Worker& worker, Cluster& cluster, uint32_t index, int rank)
    : grid(grid),
      worker(worker),
      cluster(cluster),
      index(index),
      rank(rank),
      thread_agents(round_up(grid.launch.block.volume(), LANES)),
      shared(new uint8_t[grid.shared_bytes]),
      shadow(grid.launch.checks ? grid.shared_bytes : 0) {
  for (const Grid::Array& array : grid.arrays) {
    arrays.push_back(
        {array.name, SHARED_WINDOW | rank << RANK_SHIFT | array.offset, array.size, &shared[array.offset]});
    arrays.back().counts_as_set = array.is_reserved || grid.is_library;
    memset(&shared[array.offset], 0xff, array.size);  // NaN, in every format
  }
  for (uint32_t warp = 0; warp * LANES < grid.launch.block.volume(); ++warp) {
    warps.emplace_back(*this, warp);
    running_warps |= bit(warp);
  }
}

uint32_t static_shared_bytes(Module& module, Function& kernel) {
  uint32_t bytes = 0;
  for (const int index : module.prepare(kernel))
    if (!module.shared[index].is_reserved)
      bytes = round_up(bytes, module.shared[index].alignment) + module.shared[index].size;
  return bytes;
}

void run(const Launch& launch) {
  Grid grid(launch);
  const uint64_t clusters = launch.grid.volume() / grid.cluster.volume();
  const int cores = launch.checks ? 1 : std::clamp<uint64_t>(clusters, 1, launch.cores);
  Board board = {Progress(launch, clusters)};
  board.busy = cores;
  {
    std::vector<std::jthread> others;
    for (int i = 1; i < cores; ++i) others.emplace_back([&] { Scheduler(grid, board).run(); });
    Scheduler(grid, board).run();
  }
  fflush(stdout);
  if (board.fault) throw *board.fault;
}

}  // namespace emulator
