// Whatever decides the grouping (kernel, team, items, parts) follows from the length, the inner
// size and the dtypes. The batch size and the address choose only the schedule and the accesses.
#include "plan/kernels.h"

#include <algorithm>

#include "plan/access.h"
#include "plan/arithmetic.h"
#include "plan/launch.h"

namespace lanefold::plan {
namespace {

constexpr int kCacheLineBytes = 128;
constexpr int kWarp = 32;
// A tile takes this many interleaved lines whole, so that it can be loaded flat.
constexpr int kNarrowInner = 64;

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
    const int laws = describe(problem.fold, problem.element).laws;
    spec_.wide_index = length_ > narrow_index_reach(laws) || lines_ > narrow_index_reach(0);
    monoid_ = describe(problem.fold, problem.element, spec_.wide_index);
    spec_.fold = problem.fold;
    spec_.element = problem.element;
    spec_.dtype = problem.dtype;
    spec_.columns = problem.columns;
    spec_.kept_rank = problem.kept.rank();
    spec_.axis_rank = problem.axis.rank();
    spec_.threads = grouping_.threads;
  }

  KernelSpecs scan() {
    spec_.kernel = Kernel::kScan;
    const bool indexed = problem_.data[kSecond] != nullptr;
    shape_tile(monoid_.value_bytes + (indexed ? monoid_.index_bytes : 0));
    for (const Operand operand : {kInput, kFirst, kSecond}) choose_tile_access(operand);
    const i64 tiles = ceil_div(length_, trip_length(spec_));
    if (tiles == 1) return {spec_};

    spec_.fanout = std::min(std::max(spec_.team, grouping_.least_fanout), grouping_.fanout);
    for (i64 reach = 1; reach < tiles; reach *= spec_.fanout) ++spec_.levels;
    const i64 groups = ceil_div(lines_, group_lines(spec_, inner_));
    if (groups >= i64{device_.stream_blocks} * device_.multiprocessors) return {spec_};
    if (device_.forward_progress) return {variant(Kernel::kScan, kSinglePass)};

    KernelSpecs passes{variant(Kernel::kScan, kSplit)};
    if (spec_.levels > 1) passes.push_back(variant(Kernel::kScanLevel, kSplit));
    passes.push_back(variant(Kernel::kScan, kRescan));
    return passes;
  }

  KernelSpecs reduce() {
    if (suits_tiles()) {
      shape_reduce_tiles();
    } else {
      problem_.columns ? shape_reduce_columns() : shape_reduce_rows();
    }
    const i64 parts = ceil_div(length_, part_length(spec_, problem_, grouping_));
    if (parts == 1) {
      choose_result_access();
      return {spec_};
    }
    const KernelSpec split = variant(spec_.kernel, kSplit);

    // The input plays no part in the second launch, so calls that differ in it share a kernel.
    spec_.kernel = Kernel::kReduceParts;
    spec_.access[kInput] = kAbsent;
    spec_.pack[kInput] = spec_.items = spec_.resident = spec_.rounds = 1;
    spec_.columns = spec_.several_slabs = false;
    spec_.team = parts <= kWarp / 2 ? 4 : parts <= i64{4} * kWarp ? kWarp : spec_.threads;
    choose_result_access();
    return {split, spec_};
  }

 private:
  KernelSpec variant(Kernel kernel, Schedule schedule) const {
    KernelSpec spec = spec_;
    spec.kernel = kernel;
    spec.schedule = schedule;
    return spec;
  }

  // See kernels/tile.h.
  void shape_tile(int slot_bytes) {
    const i64 most_items = std::max<i64>(floor_pow2(grouping_.staged_bytes / slot_bytes), 2);
    spec_.items = clamp_pow2(length_, 2, most_items);
    const int column_lines = grouping_.column_bytes / size_of(problem_.dtype[kInput]);
    const i64 least_lines =
        inner_ <= kNarrowInner ? ceil_pow2(inner_) : std::min(column_lines, kWarp);
    spec_.team = clamp_pow2(ceil_div(length_, spec_.items), 1, spec_.threads / least_lines);
    // Larger states would spill.
    const int quarters = monoid_.state_bytes > 8 ? 2 : monoid_.value_bytes == 4 ? 4 : 3;
    spec_.resident = std::max(device_.resident_threads * quarters / 4 / spec_.threads, 1);
    // Padding weighs on short runs, so these tiles are half the size.
    spec_.rounds = static_cast<int>(std::max<i64>(most_items / spec_.items / 2, 1));
  }

  void choose_tile_access(Operand operand) {
    if (problem_.data[operand] == nullptr) return;
    const Dim& along = problem_.axis.back();
    const Dim& across = problem_.kept.back();
    const int pack = full_pack(problem_, operand);
    const i64 lines = group_lines(spec_, inner_);
    const bool flat = is_dense(problem_, operand) && inner_ <= lines;
    const bool narrow = inner_ * size_of(problem_.dtype[operand]) < kSectorBytes;

    spec_.pack[operand] = pack;
    if (has_aligned_packs(problem_, along, operand, pack) && spec_.team * spec_.items >= pack) {
      spec_.access[operand] = kAlong;
    } else if (has_aligned_packs(problem_, across, operand, pack) && lines % pack == 0 &&
               !(flat && narrow)) {
      spec_.access[operand] = kAcross;
    } else if (flat) {
      spec_.access[operand] = kFlat;
      spec_.several_slabs = lines > inner_;
    } else {
      const bool lines_adjoin = across.size > 1 && across.stride[operand] < along.stride[operand];
      spec_.access[operand] = lines_adjoin ? kAcross : kAlong;
      spec_.pack[operand] = 1;
    }
  }

  // The dim that the input's packs would lie on.
  const Dim& fastest() const {
    return problem_.columns ? problem_.kept.back() : problem_.axis.back();
  }

  bool suits_tiles() const {
    const i64 size = fastest().size;
    const bool ragged = size % full_pack(problem_, kInput) != 0;
    const i64 bytes = size * size_of(problem_.dtype[kInput]);
    const bool straddles = bytes < kCacheLineBytes && bytes % kSectorBytes != 0;
    return is_dense(problem_, kInput) && inner_ <= kNarrowInner && (ragged || straddles);
  }

  // The width of a pack is part of the grouping, so a bad address must not change it.
  int choose_input_pack(Access aligned) {
    const int full = full_pack(problem_, kInput);
    const int pack = divides_into_packs(fastest(), kInput, full) ? full : 1;
    const bool whole = pack == 1 || has_aligned_packs(problem_, fastest(), kInput, pack);
    spec_.access[kInput] = whole ? aligned : kUnaligned;
    return spec_.pack[kInput] = pack;
  }

  void shape_reduce_tiles() {
    spec_.kernel = Kernel::kReduceTiles;
    shape_tile(monoid_.value_bytes);
    choose_tile_access(kInput);
  }

  void shape_reduce_rows() {
    spec_.kernel = Kernel::kReduceRows;
    const int pack = choose_input_pack(kAlong);
    const i64 packs = length_ / pack;
    const int full = full_pack(problem_, kInput);
    const int most_items = std::min(grouping_.row_loads * full, grouping_.longest_run) / pack;
    // A team's first load covers a sector, if the row does.
    const int least_team = clamp_pow2(packs, 1, kSectorBytes / kPackBytes * full / pack);
    spec_.team = clamp_pow2(ceil_div(packs, most_items), least_team, spec_.threads);
    spec_.items = clamp_pow2(ceil_div(packs, spec_.team), 1, most_items);
  }

  void shape_reduce_columns() {
    spec_.kernel = Kernel::kReduceColumns;
    const int pack = choose_input_pack(kAcross);
    spec_.items = clamp_pow2(length_, 1, i64{grouping_.column_loads} * (pack == 1 ? 2 : 1));
    const int line_packs = grouping_.column_bytes / (pack * size_of(problem_.dtype[kInput]));
    const int least_width = clamp_pow2(inner_ / pack, 1, std::min(line_packs, kWarp));
    // Each thread should make two trips before the team has to combine.
    const i64 wanted = floor_pow2(std::max<i64>(length_ / spec_.items / 2, 1));
    spec_.team = clamp_pow2(wanted, 1, spec_.threads / least_width);
  }

  void choose_result_access() {
    const int lines = spec_.kernel == Kernel::kReduceColumns ? spec_.pack[kInput] : 1;
    for (const Operand result : {kFirst, kSecond}) {
      if (problem_.data[result] == nullptr) continue;
      const int pack = std::min(lines, full_pack(problem_, result));
      spec_.access[result] = kAcross;
      spec_.pack[result] =
          has_aligned_packs(problem_, problem_.kept.back(), result, pack) ? pack : 1;
    }
  }

  const Problem& problem_;
  const Device& device_;
  const Grouping& grouping_;
  i64 lines_;
  i64 length_;
  i64 inner_;
  MonoidInfo monoid_{};
  KernelSpec spec_;
};

}  // namespace

KernelSpecs choose_kernels(const Problem& problem, const Device& device) {
  Planner planner(problem, device);
  return job_of(problem.fold) == Job::kScan ? planner.scan() : planner.reduce();
}

}  // namespace lanefold::plan
