// Which GPU kernels solve a problem.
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

// The kernels of one call, in order. The first decides how the problem is cut.
using KernelSpecs = std::vector<KernelSpec>;

// The problem must be simplified.
KernelSpecs choose_kernels(const Problem& problem, const Device& device);

}  // namespace lanefold::plan
