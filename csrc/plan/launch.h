// The launches of chosen kernels.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// A kernel's buffers and arguments share 4 KiB.
inline constexpr size_t kParameterWords = 4096 / sizeof(i64);

struct Launch {
  int kernel;  // an index into the call's `KernelSpecs`
  i64 blocks;
  std::vector<i64> arguments;  // see `Arguments`
};

struct Plan {
  std::vector<Launch> launches;
  i64 scratch_bytes = 0;
  // This many bytes at the start of scratch must be zero, or be as an earlier launch of the same
  // job left them under another epoch.
  i64 clean_bytes = 0;
  // This many bytes at the start of scratch are the launch's counters.
  i64 counter_bytes = 0;
  // Whether the scratch passes from one launch to the next.
  bool scratch_spans_launches = false;
};

// Throws std::length_error if the dims do not fit the arguments of a kernel.
void check_rank(const Problem& problem);

// The kernels may have been chosen for another problem of the same class.
Plan make_plan(const KernelSpecs& specs, const Problem& problem, const Device& device);

}  // namespace lanefold::plan
