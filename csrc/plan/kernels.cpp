// Whatever decides the grouping (kernel, team, items, chunks) follows from the length, the inner
// size and the dtypes. The batch size and the address choose only the schedule and the accesses,
// unless every grouping gives the same bits.
#include "plan/kernels.h"

#include <algorithm>

#include "plan/access.h"
#include "plan/arithmetic.h"
#include "plan/cut.h"
#include "plan/tiles.h"

namespace lanefold::plan {
namespace {

// The last block of a split reduction folds the chunks itself, if that takes it no more than this
// many loads in a row. More would cost more than a second launch does.
constexpr i64 kMostClosingLoads = 16;
// Each column of a pack has a state in registers, so a heavy monoid's packs are at most this wide.
constexpr int kHeavyPack = 4;
// Short columns share the kernel whose run has this many packs, as each length is another kernel.
constexpr int kShortestColumnRun = 4;

class Planner {
 public:
  Planner(const Problem& problem, const Device& device)
      : problem_(problem),
        device_(device),
        grouping_(device.grouping),
        lines_(problem.lines()),
        length_(problem.length()),
        inner_(problem.inner()) {
    const MonoidInfo monoid = problem.monoid();
    spec_.wide_index = length_ > narrow_index_reach(monoid.traits, monoid.scalar_bytes) ||
                       std::max(lines_, problem.segments) > narrow_index_reach();
    spec_.fold = problem.fold;
    spec_.element = problem.element;
    spec_.program = problem.program;
    spec_.inputs = problem.inputs;
    spec_.ahead = problem.ahead;
    spec_.dtype = problem.dtype;
    spec_.pack.fill(1);
    spec_.columns = problem.columns;
    spec_.reverse = problem.reverse;
    spec_.exclusive = problem.exclusive;
    spec_.ignores_nan = problem.ignores_nan;
    spec_.masked = problem.is_masked();
    spec_.segmented = problem.is_segmented();
    // Opaque states are merged across calls of any total length, so counts in them need 64 bits.
    spec_.wide_index |=
        problem.opaque != 0 && (spec_.masked || spec_.segmented || (monoid.traits & kScaled));
    for (const Operand operand : problem.operands()) {
      if (problem.is_opaque(operand)) spec_.access[operand] = kOpaque;
    }
    spec_.kept_rank = problem.kept.rank();
    spec_.axis_rank = problem.axis.rank();
    spec_.threads = grouping_.threads;
    // A team may leave a state for each thread in shared memory.
    while (spec_.threads * (monoid.state_bytes + 16) > device.shared_bytes) spec_.threads /= 2;
  }

  KernelSpecs scan() {
    KernelSpecs passes;
    choose_end_access();
    if (problem_.has(kOffsets)) passes.push_back(variant(Kernel::kEmptySegments, kStream));
    spec_.kernel = Kernel::kScan;
    shape_tile(spec_, problem_, device_);

    if (streams()) {
      passes.push_back(spec_);
    } else if (device_.forward_progress) {
      passes.push_back(variant(Kernel::kScan, kSinglePass));
    } else {
      passes.push_back(variant(Kernel::kScan, kSplit));
      if (spec_.levels > 1) passes.push_back(variant(Kernel::kScanLevel, kSplit));
      passes.push_back(variant(Kernel::kScan, kRescan));
    }
    return passes;
  }

  KernelSpecs reduce() {
    if (suits_tiles() && !is_small_and_exact()) {
      spec_.kernel = Kernel::kReduceTiles;
      shape_tile(spec_, problem_, device_);
    } else {
      problem_.columns ? shape_reduce_columns() : shape_reduce_rows();
    }
    const Cut cut = cut_of(spec_, problem_, device_);
    if (cut.chunks == 1) {
      choose_end_access();
      return {spec_};
    }
    spec_.team = cut.team;
    spec_.any_team = false;
    const KernelSpec split = variant(spec_.kernel, kSplit);
    if (closes_itself(cut)) {
      spec_.schedule = kSinglePass;
      choose_end_access();
      return {spec_};
    }

    // The second launch reads no input, so calls that differ only in their inputs share its kernel.
    spec_.kernel = Kernel::kReduceChunks;
    for (const Operand operand : problem_.operands()) {
      if (!problem_.follows_axis(operand)) continue;
      spec_.access[operand] = kAbsent;
      spec_.pack[operand] = 1;
    }
    spec_.team = spec_.items = spec_.batch = spec_.resident = spec_.rounds = spec_.staged_lines = 1;
    spec_.columns = false;
    spec_.image = kDense;
    choose_end_access();
    return {split, spec_};
  }

  KernelSpecs merge() {
    spec_.kernel = Kernel::kMergeStates;
    choose_end_access();
    return {spec_};
  }

 private:
  KernelSpec variant(Kernel kernel, Schedule schedule) const {
    KernelSpec spec = spec_;
    spec.kernel = kernel;
    spec.schedule = schedule;
    return spec;
  }

  // The dim that the input's packs would lie on.
  const Dim& fastest() const {
    return problem_.columns ? problem_.kept.back() : problem_.axis.back();
  }

  // Whether each block of a scan should take whole lines. A line of only a few tiles is not worth
  // two passes, nor the two kernels that they would need compiled.
  bool streams() const {
    const bool one_small_family = spec_.levels == 1 && spec_.fanout <= grouping_.least_fanout;
    return spec_.levels == 0 || (one_small_family && !device_.forward_progress) ||
           cut_of(spec_, problem_, device_).groups >= device_.blocks_to_fill();
  }

  // Whether the last block of a split reduction should fold the chunks. In a large reduction a
  // second launch costs little, and spares every block the wait for an atomic counter.
  bool closes_itself(const Cut& cut) const {
    const i64 loads = ceil_div(cut.group_lines * cut.chunks_team, spec_.threads) *
                      ceil_div(cut.chunks, cut.chunks_team);
    return device_.forward_progress && cut.groups <= kGroupCounters &&
           cut.groups * cut.chunks <= device_.blocks_to_fill() && loads <= kMostClosingLoads;
  }

  // Small rows of integers share one kernel, whatever their length and address.
  bool is_small_and_exact() const {
    return !problem_.columns && problem_.folds_integers() &&
           lines_ * length_ <= device_.small_elements;
  }

  bool suits_tiles() const {
    const i64 size = fastest().size;
    const bool ragged = size % full_input_pack(problem_) != 0;
    const i64 bytes = size * size_of(problem_.dtype[problem_.lead]);
    const bool straddles = bytes < kCacheLineBytes && bytes % kSectorBytes != 0;
    // Whether a broadcast input is dense depends on the batch size, which must not change the bits.
    const bool dense = problem_.inputs == 1
                           ? is_dense(problem_, kInput)
                           : problem_.axis.rank() == 1 && fastest().stride[problem_.lead] == 1;
    return dense && inner_ <= kNarrowInner && (ragged || straddles);
  }

  // The width of a pack decides the grouping, so a misaligned address must not change it.
  int choose_input_pack(Access aligned, int pack) {
    while (pack > 1 && !divides_into_packs(fastest(), problem_.lead, pack)) pack /= 2;
    for (const Operand operand : problem_.operands()) {
      if (!problem_.has(operand) || !problem_.follows_axis(operand)) continue;
      const i64 stride = fastest().stride[operand];
      const bool whole = pack == 1 || has_aligned_packs(problem_, fastest(), operand, pack);
      spec_.access[operand] = whole         ? aligned
                              : stride == 1 ? kUnaligned
                              : stride == 0 ? kConstant
                                            : kDirect;
      spec_.pack[operand] = static_cast<u8>(pack);
    }
    return pack;
  }

  void shape_reduce_rows() {
    spec_.kernel = Kernel::kReduceRows;
    spec_.team = spec_.threads;
    spec_.any_team = true;
    const bool plain = is_small_and_exact();
    const int pack = choose_input_pack(kAlong, plain ? 1 : full_input_pack(problem_));
    spec_.items = most_row_items(spec_, problem_, grouping_);
    if (plain) return;
    // Short rows take a quarter of the longest run, or also a half if their packs are 16 bytes.
    const i64 needed = ceil_div(length_ / pack, cut_of(spec_, problem_, device_).team);
    const int shortest = std::max(spec_.items / 4, 1);
    if (needed <= shortest || pack == full_input_pack(problem_))
      spec_.items = clamp_pow2(needed, shortest, spec_.items);
  }

  void shape_reduce_columns() {
    spec_.kernel = Kernel::kReduceColumns;
    const int full = full_input_pack(problem_);
    const bool costly = spec_.monoid().is_heavy();
    const int pack = choose_input_pack(kAcross, costly ? std::min(full, kHeavyPack) : full);
    // Each run costs a `combine` for each column, so it is doubled where registers allow.
    const bool longer = pack < full || (costly && spec_.monoid().value_bytes == 4 && !spec_.masked);
    const int most_items =
        std::min(loads_of_each(problem_, grouping_.column_loads) * (longer ? 2 : 1),
                 grouping_.column_elements / pack);
    spec_.items = clamp_pow2(length_, std::min(most_items, kShortestColumnRun), most_items);
    const int line_packs = grouping_.column_bytes / (pack * kPackBytes / full);
    const int least_width = clamp_pow2(inner_ / pack, 1, std::min(line_packs, kWarp));
    // Each thread should make two trips before the team has to combine.
    const i64 wanted = floor_pow2(std::max<i64>(length_ / spec_.items / 2, 1));
    spec_.team = clamp_pow2(wanted, 1, spec_.threads / least_width);
  }

  void choose_end_access() {
    // A thread that has whole columns to itself writes their results as packs.
    const bool alone =
        spec_.kernel == Kernel::kReduceColumns && spec_.team == 1 && spec_.schedule == kStream;
    const int lines = alone ? spec_.pack[kInput] : 1;
    for (const Operand operand : problem_.operands()) {
      if (!problem_.has(operand) || problem_.follows_axis(operand) || problem_.is_opaque(operand))
        continue;
      spec_.access[operand] = problem_.is_number(operand) ? kImmediate : kEnds;
      const int pack = is_result(operand) ? std::min(lines, full_pack(problem_, operand)) : 1;
      if (pack > 1 && has_aligned_packs(problem_, problem_.kept.back(), operand, pack)) {
        spec_.pack[operand] = static_cast<u8>(pack);
      }
    }
  }

  const Problem& problem_;
  const Device& device_;
  const Grouping& grouping_;
  i64 lines_;
  i64 length_;
  i64 inner_;
  KernelSpec spec_;
};

}  // namespace

KernelSpecs choose_kernels(const Problem& problem, const Device& device) {
  Planner planner(problem, device);
  if (problem.merges()) return planner.merge();
  return problem.is_ordered() || problem.has(kOffsets) ? planner.scan() : planner.reduce();
}

StateLayout state_layout(const Problem& problem) {
  const MonoidInfo monoid =
      describe(problem.fold, problem.element, problem.program,
               /*wide_index=*/true, problem.is_masked(), problem.is_segmented());
  const Dtype word = word_dtype(problem.element, monoid.scalar_bytes);
  return {word, static_cast<int>(round_up(monoid.state_bytes, kPackBytes)) / size_of(word)};
}

}  // namespace lanefold::plan
