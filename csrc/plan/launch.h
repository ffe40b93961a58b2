// A problem as launches of GPU kernels.
#pragma once

#include <vector>

#include "plan/device.h"
#include "plan/problem.h"

// X(struct in kernels/, its name in a profile)
#define LF_KERNELS(X)              \
  X(Scan, scan)                    \
  X(ScanLevel, scan_level)         \
  X(ReduceRows, reduce_rows)       \
  X(ReduceColumns, reduce_columns) \
  X(ReduceTiles, reduce_tiles)     \
  X(ReduceParts, reduce_parts)

namespace lanefold::plan {

#define LF_ENUMERATOR(name, ...) k##name,
enum class Kernel : u8 { LF_KERNELS(LF_ENUMERATOR) };
#undef LF_ENUMERATOR

// All that a kernel is compiled for: classes of layout and powers of two, never a size.
struct KernelSpec {
  Kernel kernel{};
  Fold fold{};
  Dtype element{};
  PerOperand<Dtype> dtype{};
  PerOperand<Access> access{};
  PerOperand<int> pack{1, 1, 1};  // elements in one access
  Schedule schedule = kStream;
  bool wide_index = false;
  bool columns = false;
  bool several_slabs = false;  // whether a flat tile has more than one set of interleaved lines
  int kept_rank = 1;
  int axis_rank = 1;

  int threads = 0;
  int resident = 2;  // blocks that the compiler must leave registers for on a multiprocessor
  int team = 1;      // threads that share a line
  int items = 1;     // of a run: elements in a tile, else packs
  int rounds = 1;    // lines for each team
  int levels = 0;    // of the tree above a scan's tiles
  int fanout = 2;

  auto operator<=>(const KernelSpec&) const = default;
};

struct Launch {
  KernelSpec spec;
  i64 blocks;
  i64 level = 0;  // see `Geometry`
};

struct Plan {
  std::vector<Launch> launches;
  Geometry geometry{};
  i64 scratch_bytes = 0;
  bool clear_scratch = false;
};

// The problem must be simplified.
Plan make_plan(const Problem& problem, const Device& device);

// The `Arguments` of one launch.
std::vector<i64> arguments(const Problem& problem, const Plan& plan, const Launch& launch);

}  // namespace lanefold::plan
