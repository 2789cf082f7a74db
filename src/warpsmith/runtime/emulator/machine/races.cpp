// Two accesses race if one writes and neither is known to come before the other, whichever ran first here.
#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

bool is_async(Access access) { return access == Access::async_read || access == Access::async_write; }
bool is_strong(Access access) {
  return access == Access::strong_read || access == Access::strong_write || access == Access::retry;
}

bool may_overlap(Access one, Access other, const Location& at) {
  if (is_strong(one) && is_strong(other)) return true;
  return !at.owner && std::minmax(one, other) == std::minmax(Access::read, Access::retry);
}

std::string name_of_agent(const Warp& warp, const Event& event) {
  const int beyond = int(event.agent) - warp.block.thread_agents;
  std::string name = warp.grid.name_of_thread(event.agent);
  if (beyond >= 0) name = beyond < MOST_WARPGROUPS ? text("the wgmma of warpgroup %d", beyond) : "an asynchronous copy";
  return event.block == warp.block.index ? name : name + " of " + warp.grid.name_of_block(event.block);
}

std::string name_of_work(const Warp& warp, const Event& event) {
  if (Access(event.access) == Access::write) return "cp.async to it";
  if (Access(event.access) == Access::async_write) return "asynchronous copy to it";
  return int(event.agent) < warp.block.thread_agents ? "TMA store from it" : "wgmma that reads it";
}

std::string advice(const Warp& warp, const Location& at, const Event& other) {
  if (int(other.agent) >= warp.block.thread_agents || is_async(Access(other.access))) return "a wait is missing";
  if (!at.owner) return "they need atomics, or a barrier or a fence between them";
  if (other.block != warp.block.index) return "a barrier of the cluster is missing";
  if (!warp.block.last_barrier) return "a barrier is missing, and the block has passed none yet";
  return "a barrier is missing after the one at " + warp.grid.line(warp.block.last_barrier);
}

[[noreturn]] void report(const Warp& warp, int lane, const Location& at, Access access, const Event& other,
                         bool is_ordered) {
  const std::string deed =
      text("it %s byte %lu of %s", is_write(access) ? "writes" : "reads", at.offset(), at.region->name.c_str());
  const std::string& line = warp.grid.line(other.place);
  const std::string theirs =
      ", which " + name_of_agent(warp, other) + (is_write(Access(other.access)) ? " writes at " : " reads at ") + line;
  if (is_ordered)
    warp.fail(lane, "misses a proxy fence: by TMA or wgmma " + deed + theirs + ", with no fence.proxy.async between");
  const std::string race = text("races on %s memory: ", at.owner ? "shared" : "global") + deed;
  if (other.time == UNFINISHED)
    warp.fail(lane, race + ", and nobody has waited for the " + name_of_work(warp, other) + " at " + line);
  warp.fail(lane, race + theirs + ", and either may come first: " + advice(warp, at, other));
}

inline void check_pair(const Warp& warp, int lane, const Location& at, Access access, const Event& other) {
  if (!other.time) return;
  if (!warp.knows(lane, other)) {
    if (!may_overlap(access, Access(other.access), at)) report(warp, lane, at, access, other, false);
  } else if (is_async(access) && !is_async(Access(other.access))) {
    if (warp.known[lane].at(other.block, other.agent).fenced < other.time) report(warp, lane, at, access, other, true);
  }
}

inline void check_cell(const Warp& warp, int lane, const Location& at, Access access, const Cell& cell, bool agrees) {
  // Threads that all write one value do not race, and each of their warps may read it back.
  const bool is_own = cell.writers >> warp.index & 1 && cell.write.block == warp.block.index && access == Access::read;
  if (!agrees && !is_own) check_pair(warp, lane, at, access, cell.write);
  if (!is_write(access)) return;
  for (const Event& read : cell.reads)
    if (!warp.grid.is_library || at.owner || read.block == warp.block.index) check_pair(warp, lane, at, access, read);
}

bool is_all_written(const Location& at, unsigned size) {
  return !at.region->written || !memchr(at.region->written + at.offset(), 0, size);
}

bool is_by(const Event& one, const Event& other) { return one.agent == other.agent && one.block == other.block; }

// Atomics may overlap each other, but not the plain write that they began from. So that stays in the history.
Event last_plain_write(const Cell& cell) {
  for (const Event& event : {cell.write, cell.reads[0]})
    if (Access(event.access) == Access::write) return event;
  return {};
}

}  // namespace

void Shadow::refine(Page& page, int shift) {
  auto finer = std::make_unique<Cell[]>(PAGE_BYTES >> shift);
  for (int i = 0; page.cells && i < PAGE_BYTES >> shift; ++i) finer[i] = page.cells[i >> (page.shift - shift)];
  page = {std::move(finer), shift};
}

Event Warp::event(int lane, Access access) const {
  return {block.index, worker.now, instruction->place, uint32_t(thread(lane)), uint32_t(access)};
}

void Warp::check_races(int lane, const Location& at, unsigned size, Access access) {
  if (!at.shadow) return;
  const auto [first, last, shift] = at.shadow->cells(at.shadow_offset(), size);
  for (Cell* cell = first; cell < last; ++cell)
    check_cell(*this, lane, at + ((cell - first) << shift), access, *cell, false);
}

bool Warp::observe(int lane, const Location& at, unsigned size, Access access, const void* value) {
  if (!at.shadow) return true;
  if (grid.is_library && value && !at.owner && !memcmp(at.bytes, value, size) && is_all_written(at, size)) return true;
  bool is_written = at.owner || !at.region->written;
  const Event now = event(lane, access);
  const auto [first, last, shift] = at.shadow->cells(at.shadow_offset(), size);
  for (Cell* cell = first; cell < last; ++cell) {
    const int step = (cell - first) << shift;
    const bool has_landed = cell->write.time != UNFINISHED || !at.owner;
    const bool agrees = value && has_landed && !knows(lane, cell->write) &&
                        !memcmp(at.bytes + step, static_cast<const char*>(value) + step, 1 << shift);
    check_cell(*this, lane, at + step, access, *cell, agrees);
    if (is_write(access)) {
      const bool is_same_block = cell->write.block == block.index;
      const uint32_t others = is_same_block ? cell->writers | bit(cell->write.agent / LANES % 32) : 0;
      *cell = {now, {is_strong(access) ? last_plain_write(*cell) : Event{}}, agrees ? others | bit(index) : 0, 0};
    } else {
      cell->reads[is_by(now, cell->reads[1]) || !knows(lane, cell->reads[0])] = now;
      is_written &= !at.owner || (cell->write.time && !cell->origin);
    }
  }
  if (is_write(access) && at.region->written) memset(at.region->written + at.offset(), 1, size);
  if (at.owner && at.owner != &block) {
    at.owner->visits.resize(block.cluster.blocks.size());
    at.owner->visits[block.rank] = now;
  }
  return is_written;
}

Mask Warp::observe_reads(Mask mask, const Location& at, const int64_t* steps, unsigned size) {
  const bool is_visit = at.owner && at.owner != &block;
  const uint64_t offset = at.shadow_offset();
  Mask doubtful = at.region->written ? mask : 0;
  for (const int lane : Lanes{mask}) {
    const Event now = event(lane, Access::read);
    const auto [first, last, shift] = at.shadow->cells(offset + steps[lane], size);
    for (Cell* cell = first; cell < last; ++cell) {
      if (is_visit || !knows(lane, cell->write)) observe(lane, at + steps[lane], size, Access::read);
      if (at.owner && (!cell->write.time || cell->origin)) doubtful |= bit(lane);
      cell->reads[is_by(now, cell->reads[1]) || !knows(lane, cell->reads[0])] = now;
    }
  }
  return doubtful;
}

void Warp::begin_async(int lane, const Location& at, unsigned size, Access access) {
  Event begun = event(lane, access);
  begun.time = UNFINISHED;
  record(at, size, begun);
}

// Asynchronous work is checked when it begins, and recorded both then and when it ends.
void record(const Location& at, unsigned size, const Event& event) {
  if (!at.shadow) return;
  const auto [first, last, shift] = at.shadow->cells(at.shadow_offset(), size);
  for (Cell* cell = first; cell < last; ++cell) {
    if (is_write(Access(event.access))) *cell = {event, {}, 0, 0};
    else cell->reads[cell->reads[0].time && !is_by(event, cell->reads[0])] = event;
  }
  if (is_write(Access(event.access)) && at.region->written) memset(at.region->written + at.offset(), 1, size);
}

void forget(const Location& at, unsigned size) { record(at, size, {0, 0, 0, 0, uint32_t(Access::write)}); }

// A block must not end while another may still reach into its shared memory.
void check_visits(Block& block) {
  for (size_t rank = 0; rank < block.visits.size(); ++rank) {
    const Event& visit = block.visits[rank];
    bool is_known = false;
    for (const Warp& warp : block.warps)
      for (const int lane : Lanes{warp.present}) is_known |= warp.knows(lane, visit);
    if (is_known) continue;
    block.cluster.blocks[rank].warps[visit.agent / LANES].fail_at(
        visit.place, visit.agent % LANES,
        text("reaches the shared memory of block %d of its cluster, which may have ended: a barrier of the cluster is "
             "missing",
             block.rank));
  }
}

}  // namespace emulator
