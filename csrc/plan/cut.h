// How a kernel cuts a problem into blocks. What a kernel can take as an argument at little cost is
// decided here and not in its `KernelSpec`, so that one kernel serves many lengths.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// Only the groups of lines may depend on the batch size, as the other members decide the bits.
struct Cut {
  int team;          // threads that share a line
  int items;         // length of a thread's run; see `KernelSpec::items`
  i64 trip_length;   // positions that a block takes in one trip through its loop
  i64 chunk_length;  // positions of one chunk of the axis
  i64 chunks;
  int chunks_team;  // threads that fold the chunks of a reduction's line
  i64 group_lines;  // lines that a block takes
  i64 groups;
};

Cut cut_of(const KernelSpec& spec, const Problem& problem, const Device& device);

// The lines and the positions that a kernel has room for in one trip, with its largest team.
i64 line_room(const KernelSpec& spec);
i64 position_room(const KernelSpec& spec);

// How many packs of each input a reduction's thread may hold, if it holds `loads` in all.
int loads_of_each(const Problem& problem, int loads);
// The most packs in a run of `ReduceRows`, once the accesses are chosen.
int most_row_items(const KernelSpec& spec, const Problem& problem, const Grouping& grouping);

}  // namespace lanefold::plan
