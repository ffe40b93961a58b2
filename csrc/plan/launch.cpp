#include "plan/launch.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "plan/access.h"
#include "plan/arithmetic.h"

namespace lanefold::plan {
namespace {

constexpr size_t kMostArgumentBytes = 4096 - (kOperands + 1) * sizeof(void*);
constexpr i64 kMostBlocks = (i64{1} << 31) - 1;

Divisor divisor_of(i64 value) {
  if (value > kMostBlocks) return {value, 0, 0};  // only 64-bit division meets these
  const i64 power = ceil_pow2(value);
  return {value, ((power - value) << 32) / value + 1, std::countr_zero(static_cast<u64>(power))};
}

bool is_staged(const KernelSpec& spec) {
  return spec.kernel == Kernel::kScan || spec.kernel == Kernel::kReduceTiles;
}

// See `Arguments`.
size_t argument_words(const Problem& problem) {
  const size_t operands = problem.operands().size();
  const size_t rank = problem.kept.rank() + problem.axis.rank();
  return (sizeof(Geometry) + rank * sizeof(Divisor)) / sizeof(i64) + (rank + 2) * operands +
         std::max<size_t>(problem.numbers.size(), 1);
}

Geometry geometry_of(const KernelSpec& spec, const Problem& problem, const Grouping& grouping) {
  Geometry geometry{};
  geometry.lines = problem.lines();
  geometry.length = problem.length();
  geometry.group_lines = group_lines(spec, problem.inner());
  geometry.groups = divisor_of(ceil_div(geometry.lines, geometry.group_lines));
  const bool whole = spec.kernel != Kernel::kScan && spec.schedule == kStream;
  geometry.part_length = whole ? geometry.length : part_length(spec, problem, grouping);
  geometry.parts = divisor_of(ceil_div(geometry.length, geometry.part_length));

  geometry.inner = divisor_of(problem.inner());
  for (const Operand operand : {kGain, kSeed}) {
    if (problem.is_number(operand)) {
      std::memcpy(operand == kGain ? geometry.gain : geometry.seed, problem.data[operand],
                  problem.extent(operand));
    }
  }
  geometry.segments = problem.segments;

  geometry.parameter = spec.monoid().scalar_bytes == 8
                           ? std::bit_cast<i64>(problem.parameter)
                           : std::bit_cast<i32>(static_cast<float>(problem.parameter));
  geometry.variant = problem.variant ? 1 : 0;
  geometry.counts = problem.counts ? 1 : 0;
  return geometry;
}

}  // namespace

i64 line_room(const KernelSpec& spec) {
  const int across = spec.kernel == Kernel::kReduceColumns ? spec.pack[kInput] : spec.rounds;
  return i64{spec.threads} / spec.team * across;
}

// A tile takes interleaved lines whole if it can, which keeps it in one stretch of memory.
i64 group_lines(const KernelSpec& spec, i64 inner) {
  const i64 room = line_room(spec);
  return is_staged(spec) && inner <= room ? room / inner * inner : room;
}

i64 trip_length(const KernelSpec& spec) {
  return i64{spec.team} * spec.items * (spec.kernel == Kernel::kReduceRows ? spec.pack[kInput] : 1);
}

i64 part_length(const KernelSpec& spec, const Problem& problem, const Grouping& grouping) {
  const i64 trip = trip_length(spec);
  if (spec.kernel == Kernel::kScan) return trip;
  const i64 trips = ceil_div(problem.length(), trip);
  if (trips <= grouping.unsplit_trips) return trips * trip;
  const i64 groups_alone = ceil_div(problem.inner(), group_lines(spec, problem.inner()));
  // The columns of a block each end with a costly `combine`, so fewer blocks should take more.
  const bool costly = spec.kernel == Kernel::kReduceColumns && spec.monoid().is_heavy();
  const i64 most_parts = std::max<i64>(grouping.split_blocks / (costly ? 4 : 1) / groups_alone, 1);
  return std::max<i64>(grouping.part_trips, ceil_div(trips, most_parts)) * trip;
}

Plan make_plan(const KernelSpecs& specs, const Problem& problem, const Grouping& grouping) {
  if (argument_words(problem) * sizeof(i64) > kMostArgumentBytes) {
    throw std::length_error(
        "the tensors have more dims that cannot be merged than a GPU kernel takes");
  }
  const KernelSpec& main = main_kernel(specs);
  Plan plan{{}, geometry_of(main, problem, grouping)};
  const i64 groups = plan.geometry.groups.value;
  const i64 parts = plan.geometry.parts.value;
  const auto launch = [&](int kernel, i64 blocks, i64 level = 0) {
    if (blocks > kMostBlocks) throw std::length_error("the tensor needs more than 2^31 blocks");
    if (blocks > 0) plan.launches.push_back({kernel, blocks, level});
  };
  // The complete nodes at one level of a scan's tree, for all groups.
  const auto nodes = [&](int level) {
    return groups * (parts >> level * std::countr_zero<unsigned>(main.fanout));
  };

  for (int kernel = 0; std::cmp_less(kernel, specs.size()); ++kernel) {
    const KernelSpec& spec = specs[kernel];
    if (spec.kernel == Kernel::kScanLevel) {
      for (int level = 1; level < spec.levels; ++level) launch(kernel, nodes(level), level);
    } else if (spec.kernel == Kernel::kEmptySegments) {
      const bool writes = !problem.is_scan() || problem.has(kState);
      launch(kernel, ceil_div((writes ? problem.lines() : 1) * problem.segments, spec.threads));
    } else if (spec.kernel == Kernel::kReduceParts) {
      launch(kernel, ceil_div(plan.geometry.lines, line_room(spec)));
    } else {
      launch(kernel, spec.schedule == kStream ? groups : groups * parts);
    }
  }

  if (main.schedule == kStream && main.levels == 0) return plan;
  const int state_bytes = main.monoid().state_bytes;
  if (main.kernel == Kernel::kScan) {
    // See `TileTree::node_at`.
    i64 families = 0;
    for (i64 level = 0, count = parts; level < main.levels; ++level) {
      families += count = ceil_div(count, main.fanout);
    }
    const i64 words = groups * families * main.fanout * line_room(main) * state_bytes / 4;
    plan.scratch_bytes = (kTicketWords + words) * i64{sizeof(u64)};
    plan.clear_scratch = main.schedule == kSinglePass;
  } else {
    plan.scratch_bytes = plan.geometry.lines * parts * state_bytes;
  }
  return plan;
}

std::vector<i64> arguments(const Problem& problem, const Plan& plan, const Launch& launch) {
  const size_t operands = problem.operands().size();
  std::vector<i64> words;
  words.reserve(argument_words(problem));
  const auto append = [&](std::span<const i64> more) {
    words.insert(words.end(), more.begin(), more.end());
  };
  const auto append_struct = [&]<class T>(const T& fields) {
    append(std::bit_cast<std::array<i64, sizeof(T) / sizeof(i64)>>(fields));
  };

  Geometry geometry = plan.geometry;
  geometry.level = launch.level;
  append_struct(geometry);
  for (const Operand operand : problem.operands()) {
    words.push_back(problem.has(operand) ? phase(problem, operand) : 0);
  }
  append(std::span(problem.segment_stride).first(operands));
  problem.numbers.empty() ? words.push_back(0) : append(problem.numbers);
  for (const Dims* dims : {&problem.kept, &problem.axis}) {
    for (const Dim& dim : *dims) {
      append_struct(divisor_of(dim.size));
      append(std::span(dim.stride).first(operands));
    }
  }
  return words;
}

}  // namespace lanefold::plan
