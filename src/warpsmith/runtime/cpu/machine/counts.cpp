// Counts sectors and bank conflicts.
//
// On a GPU the lanes of a warp make an access together. Here they make it one after another, so the nth time that
// each lane comes to a place in the code is taken to be one request.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

constexpr int SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4;
constexpr unsigned MOST_VISITS = 1 << 19;  // each is held until the whole warp has made it

struct Request {
  uintptr_t addresses[LANES];
  unsigned lanes;
  int size;
};

struct Site {
  Tally tally;
  bool may_merge;
  std::vector<Request> requests;  // of the warp that is running
  unsigned visits[LANES];
};

bool counting;
std::unordered_map<uintptr_t, Site> sites;
std::vector<Site*> visited;
std::vector<Tally> tallies;

// The different pieces of `unit` bytes that these lanes' accesses begin in. Returns how many there are.
int distinct(const Request& request, unsigned lanes, int unit, uintptr_t* pieces) {
  int count = 0;
  for (lanes &= request.lanes; lanes; lanes &= lanes - 1)
    pieces[count++] = request.addresses[__builtin_ctz(lanes)] / unit;
  std::sort(pieces, pieces + count);
  return std::unique(pieces, pieces + count) - pieces;
}

void settle_global(const Request& request, Tally& tally) {
  uintptr_t pieces[LANES];
  tally.transactions += distinct(request, ~0u, SECTOR_BYTES, pieces);
  tally.fewest += (distinct(request, ~0u, 1, pieces) * request.size + SECTOR_BYTES - 1) / SECTOR_BYTES;
}

bool lanes_pair_up(const Request& request, int distance) {
  for (int i = 0; i < LANES; ++i)
    if (request.lanes >> i & request.lanes >> (i ^ distance) & 1 &&
        request.addresses[i] != request.addresses[i ^ distance])
      return false;
  return true;
}

// A turn serves one word from each bank. Accesses of 8 bytes go half a warp at a time, and those of 16 a quarter:
// or twice as many lanes, if in a load each wants what its neighbour, or each what its next but one, does.
void settle_shared(const Request& request, bool may_merge, Tally& tally) {
  const int unit = std::max(request.size, BANK_BYTES), groups = BANKS * BANK_BYTES / unit;
  const bool merged = may_merge && unit > BANK_BYTES && (lanes_pair_up(request, 1) || lanes_pair_up(request, 2));
  const int together = merged ? 2 * groups : groups;
  for (int first = 0; first < LANES; first += together) {
    uintptr_t pieces[LANES];
    int depths[BANKS] = {}, turns = 0;
    const int count = distinct(request, unsigned((uint64_t(1) << together) - 1) << first, unit, pieces);
    for (int i = 0; i < count; ++i) turns = std::max(turns, ++depths[pieces[i] % groups]);
    tally.transactions += turns, tally.fewest += count > 0;
  }
}

}  // namespace

// A size of 0 keeps this lane in step with the others, and moves nothing.
void count(Position position, Kind kind, uintptr_t address, int size, bool may_merge) {
  if (!counting) return;
  Site& site = sites[position << 2 | int(kind)];
  if (site.requests.empty()) site.tally.position = position, site.tally.kind = kind, visited.push_back(&site);
  site.may_merge = may_merge;
  const unsigned visit = site.visits[lane()]++;
  if (visit == MOST_VISITS) fail(position, 0, "has come here %u times with no barrier, too many to count", visit);
  if (visit == site.requests.size()) site.requests.emplace_back();
  Request& request = site.requests[visit];
  if (size) request.addresses[lane()] = address, request.lanes |= 1u << lane(), request.size = size;
}

void settle_warp() {
  for (Site* site : visited) {
    for (const Request& request : site->requests) {
      if (!request.lanes) continue;
      ++site->tally.requests;
      if (site->tally.kind <= Kind::global_store) settle_global(request, site->tally);
      else settle_shared(request, site->may_merge, site->tally);
    }
    site->requests.clear();
    std::fill_n(site->visits, LANES, 0);
  }
  visited.clear();
}

void begin_counting(bool wanted) { counting = wanted, sites.clear(), visited.clear(); }

void report_tallies(Job& job) {
  tallies.clear();
  for (const auto& [_, site] : sites)
    if (site.tally.requests) tallies.push_back(site.tally);
  job.tallies = tallies.data(), job.tally_count = tallies.size();
}

}  // namespace emulator
