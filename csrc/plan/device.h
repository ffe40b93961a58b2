// A GPU as the planner sees it, with every constant that can be tuned.
#pragma once

#include <string_view>

namespace lanefold::plan {

// These decide how elements are grouped, and so the bits. They are fixed for a back end.
struct Grouping {
  int threads = 256;
  // The values that a thread has in a staged tile.
  int staged_bytes = 128;
  // The packs that a thread of a reduction loads before it folds them.
  int row_loads = 4;
  int column_loads = 8;
  // Beyond this many elements in a run, a thread's registers are better spent on occupancy.
  int longest_run = 32;
  // Neighbouring columns that a block takes at the least: a cache line.
  int column_bytes = 128;
  // The most children of a node in the tree above a scan's tiles: a power of two, up to a warp.
  int fanout = 32;
  // A small team has a lane for few siblings, and every line of its tile looks back.
  int least_fanout = 8;
  // A reduction of more trips through its loop than this is split, into parts of half as many or
  // more. Past `split_blocks` blocks for one batch entry, parts grow.
  int unsplit_trips = 4;
  int split_blocks = 2048;
};

struct Device {
  int multiprocessors = 1;
  // Whether a block may wait for one that started before it.
  bool forward_progress = true;
  // A scan streams if that gives each multiprocessor this many blocks. A streaming block waits
  // for each of its loads, so it takes several to keep memory busy, and more to even out the end.
  int stream_blocks = 16;
  // A block waits for its whole tile, so the compiler must leave registers for this many threads.
  int resident_threads = 1024;
  // Whether kernels must pass a known-answer check before they meet a user's data.
  bool checks_kernels = false;
  Grouping grouping{};
};

// The constant with this name, for a search of the alternatives. Throws std::out_of_range.
int& constant(Device& device, std::string_view name);

// torch does not say how many cores an Apple GPU has, so this plans for a large one. Splitting a
// scan costs half as much traffic again, so it streams sooner than on CUDA.
inline constexpr Device kAppleGpu{.multiprocessors = 40,
                                  .forward_progress = false,
                                  .stream_blocks = 4,
                                  .checks_kernels = true,
                                  .grouping = {.staged_bytes = 64}};

}  // namespace lanefold::plan
