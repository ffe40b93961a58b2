// Judges and counts the accesses of a launch.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace emulator {

inline constexpr unsigned kWarp = 32;
inline constexpr int kPoison = 0xff;  // NaN as any float, and true as any flag

// A hash of the return addresses on a thread's stack. It tells apart the places in a kernel that
// would be separate instructions if every function were inlined, as on a GPU.
using CallPath = uint64_t;

struct Access {
  const char* address;
  size_t bytes;
  bool write;
  bool coherent;  // meant for other blocks, so served by the L2 cache
  CallPath site;  // of the instruction, if traffic is counted
  unsigned block;
  unsigned thread;
};

// Groups a block's accesses into requests. The first visits of a group of lanes to a site make one
// request, their second visits another, and so on. A request lists the distinct words or sectors
// that it touches.
class Requests {
 public:
  using Request = std::vector<uintptr_t>;

  void add(const Access& access, unsigned lanes, uintptr_t first_unit, uintptr_t last_unit);
  const std::vector<Request>& all() const { return requests_; }

 private:
  struct Site {
    std::vector<unsigned> visits;             // by thread
    std::vector<std::vector<size_t>> places;  // in `requests_`, by group of lanes and then by visit
  };

  std::unordered_map<CallPath, Site> sites_;
  std::vector<Request> requests_;
};

struct Traffic {
  int64_t bytes;            // that threads asked for
  int64_t sectors;          // of 32 bytes, summed over the requests of warps
  int64_t moved;            // bytes of the distinct sectors that each block read or wrote
  int64_t shared_requests;  // of up to 128 bytes
  int64_t bank_conflicts;   // the further passes that those took
  int64_t barriers;
};

// One block's shared memory. It finds races: two threads at one byte between two barriers, of which
// one writes.
class SharedMemory {
 public:
  explicit SharedMemory(std::span<char> section);

  // Only one block's contents can be in the kernel's section.
  void swap_in() const;
  void swap_out();

  bool holds(const Access& access) const;
  bool races(const Access& access);
  void pass_barrier() { ++epoch_; }

  void count(const Access& access);
  void add_counts_to(Traffic& traffic) const;

 private:
  static constexpr unsigned kSeveral = ~0U;
  struct Touch {
    unsigned epoch = 0;
    unsigned thread = 0;
  };
  struct Byte {
    Touch written;
    Touch read;
  };

  std::span<char> section_;
  std::vector<char> contents_;
  std::vector<Byte> bytes_;
  unsigned epoch_ = 1;
  Requests requests_;  // of a warp, or of the half or quarter whose accesses make 128 bytes
};

struct Region {
  const char* data;
  int64_t bytes;
  bool writable;
};

class GlobalMemory {
 public:
  GlobalMemory(std::vector<Region> regions, bool counts)
      : regions_(std::move(regions)), counts_(counts) {}

  bool allows(const Access& access) const;
  void count(const Access& access);
  void retire(unsigned block, const SharedMemory& shared);
  bool counts() const { return counts_; }
  Traffic traffic() const { return traffic_; }

 private:
  struct BlockLog {
    Requests requests;
    std::unordered_set<uintptr_t> sectors;
  };

  std::vector<Region> regions_;
  bool counts_;
  std::unordered_map<unsigned, BlockLog> logs_;
  std::unordered_set<uintptr_t> coherent_sectors_;
  Traffic traffic_{};
};

}  // namespace emulator
