// A GPU as the planner sees it, with every constant that can be tuned.
#pragma once

#include <string_view>

namespace lanefold::plan {

// Shared memory that is set aside for alignment, and for the stubs of unused stages.
inline constexpr int kSlackBytes = 1 << 10;

// These decide how elements are grouped, and so the bits. They are fixed for an architecture.
struct Grouping {
  int threads = 256;
  // The shared memory that a staged tile may take for each thread.
  int staged_bytes = 168;
  // The packs that a thread of a reduction loads before it folds them.
  int row_loads = 8;
  int column_loads = 8;
  // The most elements that a thread's `column_loads` packs may hold.
  int column_elements = 128;
  // Beyond this many elements in a run, a thread's registers are better spent on occupancy.
  int longest_run = 32;
  // The trips that a thread makes along a row before its team combines, if combining is costly.
  int costly_trips = 4;
  // Neighbouring columns that a block takes at the least: a cache line.
  int column_bytes = 128;
  // The most children of a node in the tree above a scan's tiles: a power of two, up to a warp.
  int fanout = 32;
  // The fanout shrinks until a lane fetches at most two siblings, but never below this number.
  int least_fanout = 8;
  // A line of up to this many tiles takes `least_fanout`, which leaves less scratch to poll.
  int few_tiles = 8;
  // A reduction of more than `unsplit_trips` trips through its loop is split into chunks of
  // `chunk_trips`. Chunks grow if one batch entry would take more than `split_blocks` blocks.
  int unsplit_trips = 8;
  int chunk_trips = 2;
  int split_blocks = 2112;
};

// The share of `Device::resident_threads`, in sixths, that a kernel with a staged tile leaves
// registers for. More threads hide more of the wait for a tile, but a large state would spill: by
// default, a thread gets 64 registers at four sixths and 128 at two.
namespace occupancy {
inline constexpr int kWhole = 6;
// A kernel takes the first tier that allows the 32-bit words of its state. A light kernel, which
// has 4-byte values and no second value or mask, has registers for a larger state.
struct Tier {
  int sixths, most_light_words, most_words;
};
inline constexpr Tier kTiers[] = {{4, 6, 2}, {3, 8, 4}, {2, 16, 16}};
inline constexpr int kBeyondTiers = 1;  // only a user's monoid has so large a state
// An unsegmented scan of a state this small takes this share. One of a single word takes the whole,
// unless it needs registers to address a dense image.
inline constexpr int kSmallScanWords = 2;
inline constexpr int kSmallScan = 5;
// A scan that holds extra values for each element gives up one sixth, down to this share.
inline constexpr int kLeastCrowded = 2;
}  // namespace occupancy

struct Device {
  int multiprocessors = 1;
  // A multiprocessor's limits, and the shared memory that the driver reserves for each block.
  int multiprocessor_threads = 2048;
  int multiprocessor_shared_bytes = 228 << 10;
  int reserved_shared_bytes = 1 << 10;
  // Whether a block may wait for one that started before it, and see what that one has written.
  bool forward_progress = true;
  // A scan streams if that gives each multiprocessor this many blocks. A streaming block waits
  // for each of its loads, so it takes several to keep memory busy, and more to even out the end.
  int stream_blocks = 6;
  // A block waits for its whole tile, so the lightest kernels leave registers for this many threads
  // on a multiprocessor. Other kernels take a share of them; see `occupancy`.
  int resident_threads = 1536;
  // The most shared memory that a kernel may declare.
  int shared_bytes = 48 << 10;
  // Up to this many elements, the launch takes longer than the work.
  int small_elements = 1 << 16;
  // A stream keeps this much scratch from call to call, and clears it after this many launches.
  int kept_scratch_bytes = 1 << 20;
  int epochs = 1 << 30;
  // Whether a kernel can assert. If not, the host checks offsets.
  bool asserts = true;
  // Whether kernels must pass a known-answer check before they meet a user's data.
  bool checks_kernels = true;
  Grouping grouping{};

  // Enough blocks to keep the device busy.
  constexpr int blocks_to_fill() const { return stream_blocks * multiprocessors; }
};

// Shrinks the tiles until a multiprocessor holds three, so that one loads while others are folded.
constexpr void fit_tiles(Device& device) {
  constexpr int kLeastResidentTiles = 3;
  const int room = device.multiprocessor_shared_bytes / kLeastResidentTiles -
                   device.reserved_shared_bytes - kSlackBytes;
  Grouping& grouping = device.grouping;
  if (room >= grouping.staged_bytes * grouping.threads) return;
  grouping.staged_bytes = room / grouping.threads;
  // Such a GPU has less bandwidth to feed, and on sm_120 a sum of 128 bytes at once spills.
  grouping.column_elements = 64;
}

// The constant with this name, for a search of the alternatives. Throws std::out_of_range.
int& constant(Device& device, std::string_view name);

// torch does not say how many cores an Apple GPU has, so this plans for a large one. Splitting a
// scan costs half as much traffic again, so it streams sooner than on CUDA.
inline constexpr Device kAppleGpu{.multiprocessors = 40,
                                  .forward_progress = false,
                                  .stream_blocks = 4,
                                  .shared_bytes = 32 << 10,
                                  .kept_scratch_bytes = 0,
                                  .asserts = false,
                                  .grouping = {.staged_bytes = 88, .few_tiles = 0}};

}  // namespace lanefold::plan
