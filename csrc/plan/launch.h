// How chosen kernels cut a problem, and their launches.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// The lines that a block has room for, and those that it takes.
i64 line_room(const KernelSpec& spec);
i64 group_lines(const KernelSpec& spec, i64 inner);

// The positions that a block takes in one trip through its loop, and in one part of a split axis.
i64 trip_length(const KernelSpec& spec);
i64 part_length(const KernelSpec& spec, const Problem& problem, const Grouping& grouping);

struct Launch {
  int kernel;  // which of the call's
  i64 blocks;
  i64 level = 0;  // see `Geometry`
};

struct Plan {
  std::vector<Launch> launches;
  Geometry geometry{};
  i64 scratch_bytes = 0;
  bool clear_scratch = false;
};

// The kernels may have been chosen for a larger problem of the same class.
Plan make_plan(const KernelSpecs& specs, const Problem& problem, const Grouping& grouping);

// The `Arguments` of one launch.
std::vector<i64> arguments(const Problem& problem, const Plan& plan, const Launch& launch);

}  // namespace lanefold::plan
