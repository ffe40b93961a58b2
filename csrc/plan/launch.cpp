// Whatever decides the grouping (kernel, team, items, parts) follows from the length, the inner
// size and the dtypes. The batch size and the address choose only the schedule and the accesses.
#include "plan/launch.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "plan/access.h"
#include "plan/arithmetic.h"

namespace lanefold::plan {
namespace {

constexpr int kSectorBytes = 32;
constexpr int kCacheLineBytes = 128;
constexpr int kWarp = 32;
constexpr int kLeastFanout = 8;
// Beyond this many elements in a run, a thread's registers are better spent on occupancy.
constexpr int kLongestRun = 32;
// A tile takes this many interleaved lines whole, so that it can be loaded flat.
constexpr int kNarrowInner = 64;
constexpr i64 kMostBlocks = (i64{1} << 31) - 1;

Divisor divisor_of(i64 value) {
  if (value > kMostBlocks) return {value, 0, 0};  // only 64-bit division meets these
  const i64 power = ceil_pow2(value);
  return {value, ((power - value) << 32) / value + 1, std::countr_zero(static_cast<u64>(power))};
}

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

    Geometry& geometry = plan_.geometry;
    geometry.lines = lines_;
    geometry.length = length_;
    geometry.root = problem.root ? 1 : 0;
    geometry.divisor = monoid_.value_bytes == 8
                           ? std::bit_cast<i64>(problem.divisor)
                           : std::bit_cast<i32>(static_cast<float>(problem.divisor));
  }

  Plan scan() && {
    spec_.kernel = Kernel::kScan;
    const bool indexed = problem_.data[kSecond] != nullptr;
    const i64 tile_lines = shape_tile(monoid_.value_bytes + (indexed ? monoid_.index_bytes : 0));
    for (const Operand operand : {kInput, kFirst, kSecond}) choose_tile_access(operand);
    const i64 tiles = cut_axis(i64{spec_.team} * spec_.items);
    const i64 groups = plan_.geometry.groups.value;

    // A small team has a lane for few siblings, and every line of the tile looks back.
    if (tiles > 1) spec_.fanout = std::min(std::max(spec_.team, kLeastFanout), grouping_.fanout);
    std::vector<i64> nodes;  // the complete ones, at each level
    for (i64 reach = 1; reach < tiles; reach *= spec_.fanout) nodes.push_back(tiles / reach);
    spec_.levels = static_cast<int>(nodes.size());
    if (tiles == 1 || groups >= i64{device_.stream_blocks} * device_.multiprocessors) {
      launch(kStream, groups);
      return std::move(plan_);
    }

    // See `TileTree::node_at`.
    plan_.scratch_bytes = kSectorBytes;
    for (const i64 count : nodes) {
      plan_.scratch_bytes += groups * count * tile_lines * monoid_.state_bytes * 2;
    }
    if (device_.forward_progress) {
      plan_.clear_scratch = true;
      launch(kSinglePass, groups * tiles);
      return std::move(plan_);
    }
    launch(kSplit, groups * tiles);
    spec_.kernel = Kernel::kScanLevel;
    for (int level = 1; level < spec_.levels; ++level) {
      launch(kSplit, ceil_div(groups * nodes[level] * tile_lines, spec_.threads), level);
    }
    spec_.kernel = Kernel::kScan;
    launch(kRescan, groups * tiles);
    return std::move(plan_);
  }

  Plan reduce() && {
    const i64 trip = suits_tiles()      ? shape_reduce_tiles()
                     : problem_.columns ? shape_reduce_columns()
                                        : shape_reduce_rows();
    const i64 trips = ceil_div(length_, trip);
    const i64 most_parts =
        ceil_div(grouping_.split_blocks, ceil_div(inner_, plan_.geometry.group_lines));
    const i64 part_trips =
        trips <= grouping_.unsplit_trips
            ? trips
            : std::max<i64>(grouping_.unsplit_trips / 2, ceil_div(trips, most_parts));
    const i64 parts = cut_axis(part_trips * trip);
    if (parts == 1) {
      choose_result_access();
      launch(kStream, plan_.geometry.groups.value);
      return std::move(plan_);
    }
    plan_.scratch_bytes = lines_ * parts * monoid_.state_bytes;
    launch(kSplit, plan_.geometry.groups.value * parts);

    // The input plays no part in the second launch, so calls that differ in it share a kernel.
    spec_.kernel = Kernel::kReduceParts;
    spec_.access[kInput] = kAbsent;
    spec_.pack[kInput] = spec_.items = 1;
    spec_.columns = spec_.several_slabs = false;
    spec_.resident = spec_.rounds = 1;
    spec_.team = parts <= kWarp / 2 ? 4 : parts <= 4 * kWarp ? kWarp : spec_.threads;
    choose_result_access();
    launch(kStream, ceil_div(lines_, spec_.threads / spec_.team));
    return std::move(plan_);
  }

 private:
  void launch(Schedule schedule, i64 blocks, i64 level = 0) {
    if (blocks > kMostBlocks) throw std::length_error("the tensor needs more than 2^31 blocks");
    spec_.schedule = schedule;
    plan_.launches.push_back({spec_, blocks, level});
  }

  void cut_lines(i64 group_lines) {
    plan_.geometry.group_lines = group_lines;
    plan_.geometry.groups = divisor_of(ceil_div(lines_, group_lines));
  }

  i64 cut_axis(i64 part_length) {
    plan_.geometry.part_length = part_length;
    plan_.geometry.parts = divisor_of(ceil_div(length_, part_length));
    return plan_.geometry.parts.value;
  }

  // See kernels/tile.h. Returns the lines that the tile has room for.
  i64 shape_tile(int slot_bytes) {
    const i64 most_items = std::max<i64>(floor_pow2(grouping_.staged_bytes / slot_bytes), 2);
    spec_.items = clamp_pow2(length_, 2, most_items);
    const int column_lines = grouping_.column_bytes / size_of(problem_.dtype[kInput]);
    const i64 least_lines =
        inner_ <= kNarrowInner ? ceil_pow2(inner_) : std::min(column_lines, kWarp);
    spec_.team = clamp_pow2(ceil_div(length_, spec_.items), 1, spec_.threads / least_lines);
    // A block waits for its whole tile, so others must be there to run. Larger states would spill.
    if (monoid_.state_bytes <= 8) spec_.resident = monoid_.value_bytes == 4 ? 4 : 3;
    // Padding weighs on short runs, so these tiles are half the size.
    spec_.rounds = static_cast<int>(std::max<i64>(most_items / spec_.items / 2, 1));

    const i64 room = i64{spec_.threads} / spec_.team * spec_.rounds;
    cut_lines(inner_ <= room ? room / inner_ * inner_ : room);
    plan_.geometry.inner = divisor_of(inner_);
    plan_.geometry.slab = divisor_of(inner_ * std::min(length_, i64{spec_.team} * spec_.items));
    return room;
  }

  void choose_tile_access(Operand operand) {
    if (problem_.data[operand] == nullptr) return;
    const Dim& along = problem_.axis.back();
    const Dim& across = problem_.kept.back();
    const int pack = full_pack(problem_, operand);
    const i64 group_lines = plan_.geometry.group_lines;
    const bool flat = is_dense(problem_, operand) && inner_ <= group_lines;
    const bool narrow = inner_ * size_of(problem_.dtype[operand]) < kSectorBytes;

    spec_.pack[operand] = pack;
    if (has_aligned_packs(problem_, along, operand, pack) && spec_.team * spec_.items >= pack) {
      spec_.access[operand] = kAlong;
    } else if (has_aligned_packs(problem_, across, operand, pack) && group_lines % pack == 0 &&
               !(flat && narrow)) {
      spec_.access[operand] = kAcross;
    } else if (flat) {
      spec_.access[operand] = kFlat;
      spec_.several_slabs = group_lines > inner_;
      plan_.geometry.phase[operand] = phase(problem_, operand);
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

  // These three return the positions that a block takes in one trip through its loop.
  i64 shape_reduce_tiles() {
    spec_.kernel = Kernel::kReduceTiles;
    shape_tile(monoid_.value_bytes);
    choose_tile_access(kInput);
    return i64{spec_.team} * spec_.items;
  }

  i64 shape_reduce_rows() {
    spec_.kernel = Kernel::kReduceRows;
    const int pack = choose_input_pack(kAlong);
    const i64 packs = length_ / pack;
    const int full = full_pack(problem_, kInput);
    const int most_items = std::min(grouping_.row_loads * full, kLongestRun) / pack;
    // A team's first load covers a sector, if the row does.
    const int least_team = clamp_pow2(packs, 1, kSectorBytes / kPackBytes * full / pack);
    spec_.team = clamp_pow2(ceil_div(packs, most_items), least_team, spec_.threads);
    spec_.items = clamp_pow2(ceil_div(packs, spec_.team), 1, most_items);
    cut_lines(spec_.threads / spec_.team);
    return i64{spec_.team} * spec_.items * pack;
  }

  i64 shape_reduce_columns() {
    spec_.kernel = Kernel::kReduceColumns;
    const int pack = choose_input_pack(kAcross);
    spec_.items = clamp_pow2(length_, 1, i64{grouping_.column_loads} * (pack == 1 ? 2 : 1));
    const int line_packs = grouping_.column_bytes / (pack * size_of(problem_.dtype[kInput]));
    const int least_width = clamp_pow2(inner_ / pack, 1, std::min(line_packs, kWarp));
    // Each thread should make two trips before the team has to combine.
    const i64 wanted = floor_pow2(std::max<i64>(length_ / spec_.items / 2, 1));
    spec_.team = clamp_pow2(wanted, 1, spec_.threads / least_width);
    cut_lines(i64{spec_.threads} / spec_.team * pack);
    return i64{spec_.team} * spec_.items;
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
  Plan plan_;
};

}  // namespace

Plan make_plan(const Problem& problem, const Device& device) {
  Planner planner(problem, device);
  return job_of(problem.fold) == Job::kScan ? std::move(planner).scan()
                                            : std::move(planner).reduce();
}

std::vector<i64> arguments(const Problem& problem, const Plan& plan, const Launch& launch) {
  Geometry geometry = plan.geometry;
  geometry.level = launch.level;
  const size_t rank = problem.kept.rank() + problem.axis.rank();
  std::vector<i64> words((sizeof(Geometry) + rank * sizeof(Extent)) / sizeof(i64));
  i64* next = words.data();
  const auto append = [&](const auto& fields) {
    std::memcpy(next, &fields, sizeof(fields));
    next += sizeof(fields) / sizeof(i64);
  };
  append(geometry);
  for (const Dims* dims : {&problem.kept, &problem.axis}) {
    for (const Dim& dim : *dims) {
      append(Extent{divisor_of(dim.size),
                    {dim.stride[kInput], dim.stride[kFirst], dim.stride[kSecond]}});
    }
  }
  return words;
}

}  // namespace lanefold::plan
