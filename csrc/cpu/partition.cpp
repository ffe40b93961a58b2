#include "cpu/partition.h"

#include <algorithm>
#include <numeric>

#include "cpu/compiled.h"
#include "cpu/host.h"
#include "cpu/staging.h"
#include "plan/arithmetic.h"
#include "plan/program.h"

namespace lanefold::cpu {
namespace {

using plan::ceil_div;
using plan::Dtype;
using plan::round_up;

// Less work than this for each thread does not repay waking it.
constexpr i64 kElementsPerThread = 16 << 10;
// A chunk has enough elements to hide the cost of its merge, and enough positions to outweigh its
// states. A limit on the chunks keeps the serial sum of their totals accurate.
constexpr i64 kChunkElements = 16 << 10;
constexpr i64 kMinChunkPositions = 256;
constexpr i64 kMaxChunks = 1024;
// A reduction's accuracy does not depend on the length of its chunks, so they may be this long,
// if enough of them remain for threads to share.
constexpr i64 kLongChunkElements = 4 * kChunkElements;
constexpr i64 kLeastLongChunks = 8;
// A multiple of every vector width and run length, so that cutting there regroups nothing.
constexpr i64 kWholeRuns = 16;
// A tile with fewer elements costs more to set up than to gather.
constexpr i64 kSmallTile = 64;
// Each thread that shares a row of columns gets this many bytes, or its prefetches would steal the
// cache lines that its neighbour is writing.
constexpr i64 kMinRowBytes = 2048;
// A serial scan has no other way to use threads, and a reduction writes almost nothing.
constexpr i64 kMinSerialRowBytes = 1024;
constexpr i64 kMinReducedRowBytes = 512;
// Short columns go in groups so small that prefetching covers the time spent on their states.
constexpr i64 kShortColumns = 512;
// With this many groups for each thread, an uneven share of groups hardly matters.
constexpr i64 kGroupsPerThread = 8;

// Flags that are made from offsets take a byte of their buffer for each position.
constexpr i64 kMostFlags = 16 << 10;

// The fold whose loops serve the problem. A product in an opaque state needs its own exponent.
plan::Fold fold_of(const plan::Problem& problem) {
  using plan::Fold;
  if (problem.opaque == 0) return problem.fold;
  if (problem.fold == Fold::kRecurrence) return Fold::kScaledRecurrence;
  const bool scales =
      problem.fold == Fold::kCumprod && accepts(plan::Takes::kFloating, problem.element);
  return scales ? Fold::kScaledCumprod : problem.fold;
}

const Kernels& choose_kernels(const plan::Problem& problem, bool by_segment, bool gathered) {
  const bool wrapped =
      problem.is_scan() ? problem.is_segmented() && !by_segment : problem.is_masked();
  if (is_own(problem.fold)) return program_kernels(problem, problem.element, wrapped, gathered);
  const InstructionSet& set = instruction_set();
  const auto find = problem.is_scan() ? set.scan : set.reduce;
  const Kernels& kernels =
      find(fold_of(problem), problem.element, wrapped && problem.program == nullptr);
  // Opaque states are merged across calls of any total length, so they need a 64-bit index.
  const bool outgrown =
      ((kernels.traits & (kIndexed | kScaled)) || problem.counts) && kernels.index_bytes == 4 &&
      (problem.length() > plan::narrow_index_reach(kernels.traits) || problem.opaque != 0);
  const Dtype wide = plan::is_floating(problem.element) ? Dtype::kDouble : Dtype::kLong;
  if (problem.program == nullptr) return outgrown ? find(problem.fold, wide, wrapped) : kernels;
  // All of a program's values must have lanes as wide as the monoid's.
  const bool narrow = kernels.index_bytes < 8;
  return program_kernels(problem,
                         narrow && (outgrown || problem.program->wide) ? wide : problem.element,
                         wrapped, gathered);
}

}  // namespace

// A state is a struct of vectors whose lanes all have one size.
plan::StateLayout state_layout(const plan::Problem& problem) {
  const Kernels& kernels = choose_kernels(problem, /*by_segment=*/false, /*gathered=*/false);
  return {plan::word_dtype(problem.element, kernels.index_bytes),
          kernels.state_bytes / kernels.lanes / kernels.index_bytes};
}

Partition::Partition(const plan::Problem& problem)
    : problem(problem),
      by_segment(problem.has(kOffsets) &&
                 (!problem.is_scan() || problem.has(kInitial) || problem.has(kFinal))),
      gathered(problem.axis.rank() > 1 &&
               problem.axis.back().size * problem.kept.back().size < kSmallTile),
      kernels(choose_kernels(problem, by_segment, gathered)),
      columns(problem.columns || (problem.length() <= kernels.short_row && !problem.has(kOffsets))),
      length(problem.length()) {
  const i64 elements = problem.is_scan() ? kChunkElements
                                         : std::clamp(length * problem.inner() / kLeastLongChunks,
                                                      kChunkElements, kLongChunkElements);
  const i64 least = std::max({elements / problem.inner(), kMinChunkPositions, length / kMaxChunks});
  const bool serial = ((kernels.traits & kSerial) && problem.is_scan()) || is_one_chunk_of_many();
  chunk = serial ? length : round_up(ceil_div(length, ceil_div(length, least)), kWholeRuns);
  chunks = ceil_div(length, chunk);
  choose_across();
  choose_staging();
  choose_groups();
  choose_layers();
}

void Partition::choose_across() {
  const plan::Dims& kept = problem.kept;
  const plan::Dim* chosen = &kept.back();
  // Tiny tiles take their lines from a longer dim, unless a scan would have to scatter results.
  if (length * kept.back().size < kSmallTile && !(problem.columns && problem.is_scan()) &&
      problem.program == nullptr) {
    chosen = std::ranges::max_element(kept, {}, &plan::Dim::size);
    if (chosen->size < 4 * kept.back().size) chosen = &kept.back();
  }
  across = *chosen;
  const bool narrow = problem.columns && across.size <= kernels.narrow_columns &&
                      problem.axis.rank() == 1 &&
                      length * kept.back().size >= std::max<i64>(kSmallTile, 4 * kernels.lanes);
  layout = narrow ? kNarrow : columns ? kColumns : kRows;
  for (const plan::Dim& dim : kept) {
    if (&dim != chosen) outer.push_back(dim);
  }
}

void Partition::choose_staging() {
  for (const Operand operand : problem.operands()) {
    if (!problem.has(operand) || problem.is_packed(operand)) continue;
    if (!problem.follows_axis(operand)) {
      staged[operand] = operand != kOffsets && ((across.size > 1 && across.stride[operand] != 1) ||
                                                problem.dtype[operand] != kernels.dtype[operand]);
      continue;
    }
    const plan::Dim& width = columns ? across : problem.axis.back();
    const bool repeats = may_repeat(problem, operand) && layout != kNarrow;
    const i64 step = width.stride[operand];
    const bool gaps = (width.size > 1 && step != 1 && !(step == 0 && repeats)) ||
                      (layout == kNarrow && problem.axis.back().stride[operand] != across.size);
    staged[operand] = gaps || problem.dtype[operand] != kernels.dtype[operand] ||
                      (gathered && !plan::is_result(operand)) ||
                      (problem.casts(operand) && problem.element != kernels.dtype[kInput]);
    buffered |= staged[operand];
  }
}

void Partition::choose_groups() {
  const bool scan = problem.is_scan();
  const i64 stretch = gathered ? length : problem.axis.back().size;
  threads = static_cast<int>(
      std::clamp<i64>(problem.lines() * length / kElementsPerThread, 1, thread_count()));

  const i64 states = GroupStates::kBytes / kernels.state_bytes;
  // The loops widen complex64 initial and final values.
  const bool complex = plan::part_of(kernels.dtype[kInitial]) != kernels.dtype[kInitial];
  const int bytes = std::max({plan::size_of(kernels.dtype[problem.lead]),
                              plan::size_of(problem.dtype[problem.lead]), complex ? 16 : 4});
  const i64 room = kStagedElements * 4 / bytes;
  i64 most = std::min(states * (one_state_per_line() ? 1 : kernels.lanes), room);
  if (rows_stand_alone() && length < kSmallTile) most = room;
  // Short rows are transposed whole, so that each is read and written once.
  const i64 depth = problem.columns ? std::min(length, kWholeRuns) : length;
  if (columns) {
    if (buffered) most = std::min(most, room / depth);
    if (length < kWholeRuns && !buffered) most = std::min(most, kShortColumns);
  } else {
    most = std::clamp<i64>((buffered ? room : kLongChunkElements) / stretch, 1, most);
  }
  if (most > kernels.lanes) most -= most % kernels.lanes;

  // If there are too few groups, the threads of a reduction share chunks, which costs nothing. A
  // scan would read shared chunks twice, so it first tries smaller groups.
  const i64 outers = outer.count();
  groups_across_ = ceil_div(across.size, most);
  const bool few = threads > 1 && outers * groups_across_ < kGroupsPerThread * threads;
  const i64 row_bytes = across.size * plan::size_of(problem.dtype[scan ? kFirst : problem.lead]);
  const i64 least = !scan                        ? kMinReducedRowBytes
                    : (kernels.traits & kSerial) ? kMinSerialRowBytes
                                                 : kMinRowBytes;
  const i64 finest = problem.columns ? std::max<i64>(row_bytes / least, 1) : across.size;
  const bool wide = problem.columns && finest >= threads;
  split = few && !scan && chunks >= (wide ? kGroupsPerThread : 1) * threads;
  if (few && !split) {
    const i64 shares = threads / std::gcd<i64>(threads, outers);
    groups_across_ = std::max(groups_across_, std::min(round_up(groups_across_, shares), finest));
  }
  group_lines = ceil_div(across.size, groups_across_);
  if (columns && groups_across_ > 1) group_lines = round_up(group_lines, kernels.lanes);
  groups_across_ = ceil_div(across.size, group_lines);
  groups = outers * groups_across_;
  split |= groups < threads && chunks > 1;

  const i64 buffer_rows =
      group_lines * length <= room ? length : room / group_lines / kWholeRuns * kWholeRuns;
  tile_length = !buffered ? length : columns ? buffer_rows : room;
  if (problem.has(kOffsets)) tile_length = std::min(tile_length, kMostFlags);
}

// A group of few columns and positions costs more to set up than to fold, so groups span layers.
void Partition::choose_layers() {
  const i64 elements = across.size * length;
  if (!columns || groups_across_ > 1 || outer.rank() == 0 || split || by_segment ||
      std::ranges::count(staged, true) > 0) {
    return;
  }
  const i64 room =
      GroupStates::kBytes / (kernels.state_bytes * ceil_div(across.size, kernels.lanes));
  const i64 wanted =
      std::min({room, kChunkElements / elements, groups / (kGroupsPerThread * threads)});
  if (wanted < 2) return;
  layers = outer.back();
  outer.truncate(outer.rank() - 1);
  group_layers_ = std::min(wanted, layers.size);
  groups_of_layers_ = ceil_div(layers.size, group_layers_);
  groups = outer.count() * groups_of_layers_;
}

Group Partition::group(i64 index) const {
  // A group spans several layers only if it takes every line of `across`.
  const i64 siblings = groups_across_ * groups_of_layers_;
  const i64 which = siblings == 1 ? index : index / siblings;
  const i64 sibling = index - which * siblings;
  const i64 line = groups_across_ > 1 ? sibling * group_lines : 0;
  const i64 layer = groups_across_ > 1 ? 0 : sibling * group_layers_;

  Group group{{},
              std::min(group_layers_, layers.size - layer),
              std::min(group_lines, across.size - line),
              0};
  group.states =
      group.layers * (one_state_per_line() ? group.lines : ceil_div(group.lines, kernels.lanes));
  outer.add_offsets(which, std::span(group.offset).first(problem.operands().size()));
  for (const Operand operand : problem.operands()) {
    group.offset[operand] += line * across.stride[operand] + layer * layers.stride[operand];
  }
  return group;
}

}  // namespace lanefold::cpu
