// Arrays that a kernel may reach, and what is remembered of the accesses to them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace emulator {

using Place = uint32_t;  // a source line, as an index of Module::places
using Time = uint32_t;   // it advances at each synchronisation
constexpr Time UNFINISHED = ~Time(0);

// Generic addresses with these top bytes are not of global memory.
constexpr uint64_t SHARED_WINDOW = uint64_t(1) << 56, LOCAL_WINDOW = uint64_t(2) << 56, CODE_WINDOW = uint64_t(3) << 56;
// As on an H100, an address of shared memory holds its block's rank in the cluster above the offset.
constexpr int RANK_SHIFT = 24;
constexpr uint32_t SHARED_OFFSET_MASK = (1 << RANK_SHIFT) - 1;

// Strong accesses are volatile, relaxed or atomic, and do not race with one another. A `retry` is a compare-and-swap,
// minimum or maximum, which programs rightly precede with a plain read. TMA and wgmma access through the async proxy.
enum class Access : uint8_t { read, strong_read, async_read, write, strong_write, retry, async_write };
inline bool is_write(Access access) { return access >= Access::write; }

// An agent is a thread of a block, or one of its warpgroups or mbarriers, which stand for asynchronous work.
struct Event {
  uint32_t block;
  Time time;  // 0 if there was no event
  uint32_t place : 18, agent : 11, access : 3;
};

// The history of a few bytes. Of the reads that a later write could race with, it keeps the first and the last.
// After an atomic, the first is instead the plain write that came before it.
struct Cell {
  Event write, reads[2];
  uint32_t writers;  // a bit for each warp that wrote this same value
  Place origin;      // if the value came from unwritten memory, where that was read
};

// The cells of an address range. A page's cells are as coarse as the accesses to that page have allowed.
class Shadow {
 public:
  explicit Shadow(uint64_t bytes) : pages((bytes >> PAGE_SHIFT) + 1) {}

  struct Cells {
    Cell *first, *last;
    int shift;
  };

  // The bytes must lie within 16 aligned ones.
  Cells cells(uint64_t offset, unsigned size) {
    Page& page = pages[offset >> PAGE_SHIFT];
    const int needed = __builtin_ctz(offset | size | 16);
    if (needed < page.shift) refine(page, needed);
    Cell* first = &page.cells[(offset & (PAGE_BYTES - 1)) >> page.shift];
    return {first, first + (size >> page.shift), page.shift};
  }

 private:
  static constexpr int PAGE_SHIFT = 9, PAGE_BYTES = 1 << PAGE_SHIFT;

  struct Page {
    std::unique_ptr<Cell[]> cells;
    int shift = PAGE_SHIFT;
  };

  static void refine(Page& page, int shift);

  std::vector<Page> pages;
};

struct Region {
  std::string name;
  uint64_t address = 0, size = 0;
  uint8_t* bytes = nullptr;
  bool is_read_only = false;
  uint8_t* written = nullptr;                // a flag for each byte; null if all are taken to be
  std::unique_ptr<Shadow> shadow = nullptr;  // during a launch with checks
  uint64_t margin = 1 << 23;                 // how far round it an address can be nothing but an overrun
  bool counts_as_set = false;                // shared memory that may be read before it is written

  bool holds(uint64_t first, uint64_t count) const {
    return first - address < size && count <= size - (first - address);
  }
};

}  // namespace emulator
