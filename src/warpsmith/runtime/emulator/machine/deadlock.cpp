// Says what each warp waits for, once none can go on.
#include "machine.h"

namespace emulator {
namespace {

constexpr size_t MOST_LINES = 12;

std::string polled(const Warp& warp, uint64_t address) {
  if (address < SHARED_WINDOW) return "global memory to change";
  const auto found = warp.block.mbarriers.find(address & SHARED_OFFSET_MASK);
  if (found == warp.block.mbarriers.end()) return "shared memory to change";
  const Mbarrier& barrier = found->second;
  const std::string bytes = barrier.bytes_due < 0 ? text("has %d bytes more than it expects", -barrier.bytes_due)
                                                  : text("%d bytes", barrier.bytes_due);
  return text("phase %u of an mbarrier, which lacks %d of %d arrivals and %s", barrier.phase, barrier.arrivals_due,
              barrier.expected, bytes.c_str());
}

std::string awaited(const Warp& warp, const Path& path) {
  const int lane = first_lane(path.mask);
  const Instruction* at = path.next;
  std::string what = "the rest of its warp";
  if (warp.waiting >> lane & 1 && warp.arrivals[lane].members) {
    what = text("lanes %#x of its warp, and some of them never come", warp.arrivals[lane].members);
  } else if (warp.waiting >> lane & 1) {
    what = "a barrier of the block";
  } else if (at->opcode.starts_with("barrier.cluster")) {
    what = "the cluster's barrier";
  } else if (path.polled_before) {
    at = path.poll;
    what = polled(warp, path.poll_address);
  } else if (at->opcode.starts_with("wgmma") && path.mask == ALL_LANES) {
    what = "the rest of its warpgroup";
  }
  return "at " + warp.grid.line(at->place) + " for " + what;
}

}  // namespace

void report_deadlock(const std::vector<std::unique_ptr<Cluster>>& clusters) {
  std::string report;
  size_t lines = 0;
  const Warp* first = nullptr;
  for (const auto& cluster : clusters)
    for (const Block& block : cluster->blocks) {
      std::map<std::string, std::string> waiters;
      for (const Warp& warp : block.warps)
        for (const Path& path : warp.paths) {
          std::string& names = waiters[awaited(warp, path)];
          names += text(names.empty() ? "warp %d" : ", %d", warp.index);
          if (path.mask != warp.present) names += text(" (lanes %#x)", path.mask);
          if (!first) first = &warp;
        }
      for (const auto& [what, names] : waiters)
        if (++lines <= MOST_LINES)
          report += "\n  " + names + " of " + block.grid.name_of_block(block.index) + " waits " + what;
    }
  if (lines > MOST_LINES) report += text("\n  and %lu more", lines - MOST_LINES);
  const Path& path = first->paths[0];
  const Place place = (path.polled_before && !(first->waiting & path.mask) ? path.poll : path.next)->place;
  first->fail_at(place, first_lane(path.mask), "is in a deadlock:" + report);
}

}  // namespace emulator
