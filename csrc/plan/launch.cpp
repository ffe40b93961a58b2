#include "plan/launch.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "plan/access.h"
#include "plan/arithmetic.h"
#include "plan/cut.h"

namespace lanefold::plan {
namespace {

constexpr i64 kMostBlocks = (i64{1} << 31) - 1;

FastDivisor divisor_of(i64 value) {
  if (value > kMostBlocks) return {value, 0, 0};  // only 64-bit division meets these
  const i64 power = ceil_pow2(value);
  return {value, ((power - value) << 32) / value + 1, std::countr_zero(static_cast<u64>(power))};
}

// See `Arguments`.
size_t argument_words(const Problem& problem, size_t operands) {
  const size_t rank = problem.kept.rank() + problem.axis.rank();
  return (sizeof(Geometry) + rank * sizeof(FastDivisor)) / sizeof(i64) + (rank + 2) * operands +
         std::max<size_t>(problem.numbers.size(), 1);
}

Geometry geometry_of(const KernelSpec& spec, const Problem& problem, const Cut& cut) {
  Geometry geometry{};
  geometry.lines = problem.lines();
  geometry.length = problem.length();
  geometry.group_lines = divisor_of(cut.group_lines);
  geometry.groups = divisor_of(cut.groups);
  geometry.chunk_length = cut.chunk_length;
  geometry.chunks = divisor_of(cut.chunks);
  geometry.chunks_team_log = std::countr_zero<unsigned>(cut.chunks_team);

  geometry.team_log = std::countr_zero<unsigned>(cut.team);
  geometry.items = cut.items;
  geometry.span = divisor_of(std::min(cut.trip_length, geometry.length));
  geometry.inner = divisor_of(problem.inner());
  for (const Operand operand : problem.operands()) {
    if (problem.is_number(operand)) {
      std::memcpy(is_input(operand) ? geometry.input : geometry.initial, problem.data[operand],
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

std::vector<i64> arguments(const Problem& problem, const Geometry& geometry) {
  const size_t operands = problem.operands().size();
  std::vector<i64> words;
  words.reserve(argument_words(problem, operands));
  const auto append = [&](std::span<const i64> more) {
    words.insert(words.end(), more.begin(), more.end());
  };
  const auto append_struct = [&]<class T>(const T& fields) {
    append(std::bit_cast<std::array<i64, sizeof(T) / sizeof(i64)>>(fields));
  };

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

void size_scratch(Plan& plan, const KernelSpec& main, const Problem& problem, const Cut& cut) {
  if (main.schedule == kStream && main.levels == 0) return;
  const int state_bytes = main.monoid().state_bytes;
  if (main.kernel == Kernel::kScan) {
    // See `TileTree::node_at`.
    i64 families = 0;
    for (i64 level = 0, count = cut.chunks; level < main.levels; ++level) {
      families += count = ceil_div(count, main.fanout);
    }
    const i64 words = cut.groups * families * main.fanout * line_room(main) * state_bytes / 4;
    plan.counter_bytes = kTicketWords * i64{sizeof(u64)};
    plan.clean_bytes = plan.scratch_bytes = plan.counter_bytes + words * i64{sizeof(u64)};
  } else {
    plan.clean_bytes = plan.counter_bytes = kGroupCounters * i64{sizeof(u32)};
    plan.scratch_bytes = plan.counter_bytes + problem.lines() * cut.chunks * state_bytes;
  }
  if (main.schedule != kSinglePass) plan.clean_bytes = plan.counter_bytes = 0;
  plan.scratch_spans_launches = main.schedule == kSplit;
}

}  // namespace

void check_rank(const Problem& problem) {
  // All built-in folds have the limit of an adjoint, so that no backward pass is refused.
  const size_t operands = operands_of(problem.program, /*inputs=*/3).size();
  if (operands + 1 + argument_words(problem, operands) > kParameterWords) {
    throw std::length_error(
        "the tensors have more dims that cannot be merged than a GPU kernel takes");
  }
}

Plan make_plan(const KernelSpecs& specs, const Problem& problem, const Device& device) {
  const KernelSpec& main = main_kernel(specs);
  const Cut cut = cut_of(main, problem, device);
  Geometry geometry = geometry_of(main, problem, cut);
  Plan plan;
  const auto launch = [&](int kernel, i64 blocks, i64 level = 0) {
    if (blocks > kMostBlocks) throw std::length_error("the tensor needs more than 2^31 blocks");
    geometry.level = level;
    if (blocks > 0) plan.launches.push_back({kernel, blocks, arguments(problem, geometry)});
  };
  // The complete nodes at one level of a scan's tree, for all groups.
  const auto nodes = [&](int level) {
    return cut.groups * (cut.chunks >> level * std::countr_zero<unsigned>(main.fanout));
  };

  for (int kernel = 0; std::cmp_less(kernel, specs.size()); ++kernel) {
    const KernelSpec& spec = specs[kernel];
    if (spec.kernel == Kernel::kScanLevel) {
      for (int level = 1; level < spec.levels; ++level) launch(kernel, nodes(level), level);
    } else if (spec.kernel == Kernel::kEmptySegments) {
      const bool writes = !problem.is_scan() || problem.has(kFinal);
      launch(kernel, ceil_div((writes ? problem.lines() : 1) * problem.segments, spec.threads));
    } else if (spec.kernel == Kernel::kReduceChunks) {
      launch(kernel, ceil_div(problem.lines(), spec.threads / cut.chunks_team));
    } else {
      launch(kernel, spec.schedule == kStream ? cut.groups : cut.groups * cut.chunks);
    }
  }
  size_scratch(plan, main, problem, cut);
  return plan;
}

}  // namespace lanefold::plan
