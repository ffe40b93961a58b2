// Which GPU kernels solve a problem.
#pragma once

#include <vector>

#include "plan/device.h"
#include "plan/problem.h"

// X(struct in kernels/, its name in a profile)
#define LF_KERNELS(X)              \
  X(Scan, scan)                    \
  X(ScanLevel, scan_level)         \
  X(EmptySegments, empty_segments) \
  X(ReduceRows, reduce_rows)       \
  X(ReduceColumns, reduce_columns) \
  X(ReduceTiles, reduce_tiles)     \
  X(ReduceChunks, reduce_parts)    \
  X(MergeStates, merge_states)

namespace lanefold::plan {

#define LF_ENUMERATOR(name, ...) k##name,
enum class Kernel : u8 { LF_KERNELS(LF_ENUMERATOR) };
#undef LF_ENUMERATOR

// All that a kernel is compiled for: classes of layout and of length, never a size. See also `Cut`.
struct KernelSpec {
  Kernel kernel{};
  Fold fold{};
  Dtype element{};
  const Program* program = nullptr;
  int inputs = 1;
  u32 ahead = 0;
  PerOperand<Dtype> dtype{};
  PerOperand<Access> access{};
  PerOperand<u8> pack{};  // elements in one access
  Schedule schedule = kStream;
  bool wide_index = false;
  bool columns = false;
  bool reverse = false;
  bool exclusive = false;
  bool ignores_nan = false;
  bool masked = false;
  bool segmented = false;
  int kept_rank = 1;
  int axis_rank = 1;

  // See kernels/stage.h.
  Image image = kDense;
  int staged_lines = 1;
  bool transposes = false;
  bool first_in_place = false;   // whether the first result overwrites the first input's stage
  bool second_in_place = false;  // likewise the second result, for a built-in monoid

  int threads = 0;
  int resident = 2;       // blocks that the compiler must leave registers for on a multiprocessor
  int team = 1;           // threads that share a line
  bool any_team = false;  // whether a launch may choose a smaller team
  int items = 1;          // a run's room: elements if the kernel stages tiles, and otherwise packs
  int batch = 1;          // how many of a run's elements are in registers at once
  int rounds = 1;         // lines that a team of one has room for, if the image is not dense
  int levels = 0;         // height of the tree above a scan's tiles
  int fanout = 2;

  MonoidInfo monoid() const {
    return describe(fold, element, program, wide_index, masked, segmented);
  }
  auto operator<=>(const KernelSpec&) const = default;
};

// The kernels of one call, in order. `main_kernel` decides how the problem is cut.
using KernelSpecs = std::vector<KernelSpec>;

inline const KernelSpec& main_kernel(const KernelSpecs& specs) {
  return specs[specs[0].kernel == Kernel::kEmptySegments ? 1 : 0];
}

// The problem must be simplified.
KernelSpecs choose_kernels(const Problem& problem, const Device& device);

// How the kernels store the problem's opaque states.
StateLayout state_layout(const Problem& problem);

}  // namespace lanefold::plan
