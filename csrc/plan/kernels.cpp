// Whatever decides the grouping (kernel, team, items, parts) follows from the length, the inner
// size and the dtypes. The batch size and the address choose only the schedule and the accesses.
#include "plan/kernels.h"

#include <algorithm>

#include "plan/access.h"
#include "plan/arithmetic.h"
#include "plan/launch.h"
#include "plan/tiles.h"

namespace lanefold::plan {
namespace {

constexpr int kCacheLineBytes = 128;

int clamp_pow2(i64 wanted, i64 least, i64 most) {
  return static_cast<int>(std::clamp(ceil_pow2(wanted), least, std::max(least, most)));
}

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
    spec_.wide_index = length_ > narrow_index_reach(monoid.laws, monoid.scalar_bytes) ||
                       std::max(lines_, problem.segments) > narrow_index_reach();
    spec_.fold = problem.fold;
    spec_.element = problem.element;
    spec_.program = problem.program;
    spec_.dtype = problem.dtype;
    spec_.pack.fill(1);
    spec_.columns = problem.columns;
    spec_.reverse = problem.reverse;
    spec_.exclusive = problem.exclusive;
    spec_.ignores_nan = problem.ignores_nan;
    spec_.masked = problem.is_masked();
    spec_.segmented = problem.is_segmented();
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

    const i64 groups = ceil_div(lines_, group_lines(spec_, inner_));
    if (spec_.levels == 0 || groups >= i64{device_.stream_blocks} * device_.multiprocessors) {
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
    if (suits_tiles()) {
      spec_.kernel = Kernel::kReduceTiles;
      shape_tile(spec_, problem_, device_);
    } else {
      problem_.columns ? shape_reduce_columns() : shape_reduce_rows();
    }
    const i64 parts = ceil_div(length_, part_length(spec_, problem_, grouping_));
    if (parts == 1) {
      choose_end_access();
      return {spec_};
    }
    const KernelSpec split = variant(spec_.kernel, kSplit);

    // The input plays no part in the second launch, so calls that differ in it share a kernel.
    spec_.kernel = Kernel::kReduceParts;
    for (const Operand operand : problem_.operands()) {
      if (!problem_.follows_axis(operand)) continue;
      spec_.access[operand] = kAbsent;
      spec_.pack[operand] = 1;
    }
    spec_.items = spec_.batch = spec_.resident = spec_.rounds = 1;
    spec_.columns = false;
    spec_.image = kDense;
    spec_.team = parts <= kWarp / 2 ? 4 : parts <= i64{4} * kWarp ? kWarp : spec_.threads;
    choose_end_access();
    return {split, spec_};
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

  // The elements in a pack of the widest input.
  int full_input_pack() const {
    int pack = kPackBytes;
    for (int k = 0; k < problem_.inputs; ++k)
      pack = std::min(pack, full_pack(problem_, input_operand(k)));
    return pack;
  }

  // Inputs share the registers that loads may take.
  int loads_of_each(int loads) const {
    return std::max(loads / static_cast<int>(ceil_pow2(problem_.inputs)), 1);
  }

  bool suits_tiles() const {
    const i64 size = fastest().size;
    const bool ragged = size % full_input_pack() != 0;
    const i64 bytes = size * size_of(problem_.dtype[problem_.lead]);
    const bool straddles = bytes < kCacheLineBytes && bytes % kSectorBytes != 0;
    // Whether a broadcast input is dense depends on the batch, which must have no say.
    const bool dense = problem_.inputs == 1
                           ? is_dense(problem_, kInput)
                           : problem_.axis.rank() == 1 && fastest().stride[problem_.lead] == 1;
    return dense && inner_ <= kNarrowInner && (ragged || straddles);
  }

  // The width of a pack is part of the grouping, so a bad address must not change it.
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
    const int pack = choose_input_pack(kAlong, full_input_pack());
    const i64 packs = length_ / pack;
    const int full = full_input_pack();
    const int most_items =
        std::min(loads_of_each(grouping_.row_loads) * full, grouping_.longest_run) / pack;
    // A team's first load covers a sector, if the row does.
    const int least_team = clamp_pow2(packs, 1, kSectorBytes / kPackBytes * full / pack);
    spec_.team = clamp_pow2(ceil_div(packs, most_items), least_team, spec_.threads);
    const MonoidInfo monoid = spec_.monoid();
    if (monoid.is_heavy() || (monoid.laws & (kScaled | kSerial))) {
      const int line_team = std::min(spec_.team, 2 * kCacheLineBytes / kPackBytes * full / pack);
      spec_.team = clamp_pow2(ceil_div(packs, most_items * grouping_.costly_trips), line_team,
                              spec_.threads);
    }
    spec_.items = clamp_pow2(ceil_div(packs, spec_.team), 1, most_items);
  }

  void shape_reduce_columns() {
    spec_.kernel = Kernel::kReduceColumns;
    // Each column of a pack has a state in registers, and a `combine` to pay for each run.
    const int full = full_input_pack();
    const bool costly = spec_.monoid().is_heavy();
    const int pack = choose_input_pack(kAcross, costly ? std::min(full, 4) : full);
    const bool longer = pack < full || (costly && spec_.monoid().value_bytes == 4 && !spec_.masked);
    spec_.items =
        clamp_pow2(length_, 1, i64{loads_of_each(grouping_.column_loads)} * (longer ? 2 : 1));
    const int line_packs = grouping_.column_bytes / (pack * kPackBytes / full);
    const int least_width = clamp_pow2(inner_ / pack, 1, std::min(line_packs, kWarp));
    // Each thread should make two trips before the team has to combine.
    const i64 wanted = floor_pow2(std::max<i64>(length_ / spec_.items / 2, 1));
    spec_.team = clamp_pow2(wanted, 1, spec_.threads / least_width);
  }

  void choose_end_access() {
    const int lines = spec_.kernel == Kernel::kReduceColumns ? spec_.pack[kInput] : 1;
    for (const Operand operand : problem_.operands()) {
      if (!problem_.has(operand) || problem_.follows_axis(operand)) continue;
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
  return problem.is_ordered() || problem.has(kOffsets) ? planner.scan() : planner.reduce();
}

}  // namespace lanefold::plan
