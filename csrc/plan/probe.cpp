#include "plan/probe.h"

#include <algorithm>
#include <span>

#include "plan/access.h"
#include "plan/arithmetic.h"
#include "plan/cut.h"

namespace lanefold::plan {
namespace {

constexpr i64 kProbeSegments = 9;
// One verdict serves every call of the same kernels, so a probe's norm has a fixed order.
constexpr double kProbeOrder = 3;

// Cuts the dims down to about `count` elements. The innermost keeps its size modulo `step`, and the
// next two keep a second index so that their strides matter.
void shrink(Dims& dims, i64 count, i64 step) {
  for (int d = dims.rank() - 1, kept = 0; d >= 0; --d, ++kept) {
    i64& size = dims.begin()[d].size;
    const i64 wanted =
        kept == 0 ? round_up(count, step) + size % step : std::max<i64>(count, kept <= 2 ? 2 : 1);
    size = std::min(size, wanted);
    count = ceil_div(count, size);
  }
}

// Lengthens the innermost dim, by multiples of `step`, until there are nearly `count` elements.
void grow(Dims& dims, i64 count, i64 step) {
  i64& size = dims.end()[-1].size;
  size += std::max<i64>(count / (dims.count() / size) - size, 0) / step * step;
}

// Lays an operand out densely, with the first list of dims innermost.
void lay_out(Operand operand, std::initializer_list<std::span<Dim>> lists, i64 stride = 1) {
  for (const std::span<Dim> dims : lists) {
    for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
      dim->stride[operand] = stride;
      stride *= dim->size;
    }
  }
}

}  // namespace

Device for_probes(Device device) {
  device.stream_blocks = 0;
  return device;
}

Problem make_probe(const KernelSpecs& specs, const Problem& problem, const Device& device,
                   bool fills) {
  const KernelSpec& main = main_kernel(specs);
  const bool scan = main.kernel == Kernel::kScan;
  // The probe is large enough for two groups of lines, several chunks and a node above the tiles.
  const i64 tiles = std::max(main.levels > 1 ? main.fanout + 1 : 0, 5);
  const i64 trips = scan ? tiles : device.grouping.unsplit_trips + 1;
  const bool packs_across = problem.columns || std::ranges::count(main.access, kAcross) > 0;

  Problem probe = problem;
  probe.program = main.program;
  probe.numbers = {};
  shrink(probe.axis, trips * position_room(main), kPackBytes);
  if (fills && main.any_team) {
    grow(probe.axis, position_room(main) * (main.kernel == Kernel::kReduceRows ? trips : 1) - 1,
         kPackBytes);
  }
  const i64 lines = cut_of(main, probe, for_probes(device)).group_lines + 1;
  shrink(probe.kept, lines, packs_across ? kPackBytes : 1);
  if (!packs_across) grow(probe.kept, lines, 1);
  probe.parameter = problem.fold == Fold::kNormP ? kProbeOrder
                    : problem.counts || problem.parameter == 1
                        ? 1
                        : static_cast<double>(probe.length());
  // The CPU lays out opaque states differently, so a probe is given no opaque states to read.
  probe.segments = problem.has(kOffsets) ? kProbeSegments : 0;

  const std::span<Dim> kept(probe.kept.begin(), probe.kept.end());
  const std::span<Dim> axis(probe.axis.begin(), probe.axis.end());
  for (const Operand operand : problem.operands()) {
    const Access access = main.access[operand];
    if (!problem.has(operand) || operand == kOffsets || problem.is_number(operand)) continue;
    if (access == kOpaque) {
      lay_out(operand, {kept}, problem.state_words);
      probe.segment_stride[operand] = 0;
    } else if (access == kConstant && !scan && main.kernel != Kernel::kReduceTiles) {
      lay_out(operand, {axis, kept});
      (problem.columns ? kept : axis).back().stride[operand] = 0;
    } else if (!problem.follows_axis(operand) || access == kConstant) {
      lay_out(operand, {kept});
      if (access != kConstant && problem.has(kOffsets))
        probe.segment_stride[operand] = probe.lines();
    } else if (access == kFlat && problem.columns) {
      lay_out(operand, {kept.last(1), axis, kept.first(kept.size() - 1)});
    } else if (access == kAcross || (access == kUnaligned && problem.columns)) {
      lay_out(operand, {kept, axis});
    } else {
      lay_out(operand, {axis, kept});
    }
  }
  return probe;
}

}  // namespace lanefold::plan
