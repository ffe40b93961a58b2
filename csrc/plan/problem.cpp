#include "plan/problem.h"

#include <algorithm>
#include <limits>

#include "plan/arithmetic.h"
#include "plan/program.h"

namespace lanefold::plan {
namespace {

// How far one step along a dim moves. An expanded dim reads nothing new, so it goes outermost.
i64 distance(const Dim& dim, Operand operand) {
  return dim.stride[operand] == 0 || dim.size == 1 ? std::numeric_limits<i64>::max()
                                                   : dim.stride[operand];
}

// An insertion sort: stable, and with no allocation.
void sort_by_memory(Dims& dims, Operand operand) {
  const auto outer = [=](const Dim& a, const Dim& b) {
    return distance(a, operand) > distance(b, operand);
  };
  for (Dim* next = dims.begin(); next != dims.end(); ++next) {
    std::rotate(std::upper_bound(dims.begin(), next, *next, outer), next, next + 1);
  }
}

// Joins neighbours that every operand walks as one dim.
void merge(Dims& dims, size_t operands) {
  Dim* const merged = dims.begin();
  int rank = 0;
  for (const Dim& dim : dims) {
    if (dim.size == 1) continue;
    const auto continues = [&](i64 inner, i64 outer) { return outer == inner * dim.size; };
    if (rank > 0 && std::equal(dim.stride.begin(), dim.stride.begin() + operands,
                               merged[rank - 1].stride.begin(), continues)) {
      merged[rank - 1] = {merged[rank - 1].size * dim.size, dim.stride};
    } else if (&merged[rank++] != &dim) {
      merged[rank - 1] = dim;
    }
  }
  dims.truncate(rank);
  if (rank == 0) dims.push_back({1, {}});
}

i64 nearest(const Dims& dims, Operand operand) {
  i64 least = std::numeric_limits<i64>::max();
  for (const Dim& dim : dims) least = std::min(least, distance(dim, operand));
  return least;
}

bool is_contiguous_rows(const Problem& problem) {
  i64 expected = problem.length();
  for (int d = problem.kept.rank() - 1; d >= 0; --d) {
    if (problem.kept[d].stride[problem.lead] != expected) return false;
    expected *= problem.kept[d].size;
  }
  return true;
}

MonoidInfo describe_own(const Program& program, bool wide_index) {
  const int widest = std::max(size_of(std::ranges::max(program.fields, {}, size_of)), 4);
  const int bytes = widest * static_cast<int>(program.fields.size());
  return {program.commutes ? kCommutative : 0, 0, 1, widest, bytes, wide_index ? 8 : 4, bytes};
}

}  // namespace

i64 Dims::count() const {
  i64 count = 1;
  for (const Dim& dim : *this) count *= dim.size;
  return count;
}

i64 Dims::offset(i64 index, Operand operand) const {
  i64 offset = 0;
  for (int d = rank_ - 1; d > 0; index /= dims_[d--].size) {
    offset += index % dims_[d].size * dims_[d].stride[operand];
  }
  return offset + index * dims_[0].stride[operand];
}

void Dims::add_offsets(i64 index, std::span<i64> offsets) const {
  for (int d = rank_ - 1; d >= 0 && index > 0; --d) {
    const i64 outer = index < dims_[d].size ? 0 : index / dims_[d].size;
    const i64 step = index - outer * dims_[d].size;
    for (size_t operand = 0; operand < offsets.size(); ++operand) {
      offsets[operand] += step * dims_[d].stride[operand];
    }
    index = outer;
  }
}

void Problem::add_dim(const Dim& dim, bool folded) {
  if (dim.size > 1) (folded ? axis : kept).push_back(dim);
}

bool Problem::is_ordered() const { return is_scan() || (is_own(fold) && !program->commutes); }

void Problem::simplify() {
  const auto lines_adjoin = [&](Operand operand) {
    return nearest(kept, operand) < nearest(axis, operand);
  };
  // A scan's output is as large as its input, so it takes columns if either is laid out so. But the
  // layout decides the grouping, so a contiguous batch must take rows, as a lone row does.
  const bool output_leads = is_scan() && lines_adjoin(kFirst) && !is_contiguous_rows(*this);
  columns = output_leads || lines_adjoin(lead);
  // Broadcast rows are read repeatedly in any order, so the output's layout orders the lines.
  const auto repeats = [&](const Dim& dim) { return dim.stride[lead] == 0; };
  const bool by_output = output_leads || (!columns && std::ranges::any_of(kept, repeats));
  sort_by_memory(kept, !by_output ? lead : has(kFirst) ? kFirst : kSecond);

  // A fold that depends on order or returns positions must keep the folded dims as given.
  if (axis.rank() > 1 && !is_ordered() && !(monoid().traits & kIndexed)) sort_by_memory(axis, lead);
  merge(kept, operands().size());
  merge(axis, operands().size());
}

i64 Problem::first_offset_from(i64 position) const {
  const auto search = [&]<class T>(const T* offsets) {
    return std::lower_bound(offsets, offsets + segments + 1, position) - offsets;
  };
  return dtype[kOffsets] == Dtype::kInt ? search(reinterpret_cast<const i32*>(data[kOffsets]))
                                        : search(reinterpret_cast<const i64*>(data[kOffsets]));
}

i64 Problem::extent(Operand operand) const {
  if (!has(operand)) return 0;
  i64 last = operand == kOffsets ? segments : (segments - 1) * segment_stride[operand];
  for (const Dims* dims : {&kept, &axis}) {
    for (const Dim& dim : *dims) last += (dim.size - 1) * dim.stride[operand];
  }
  const i64 words = is_opaque(operand)   ? state_words
                    : is_packed(operand) ? std::ssize(program->fields)
                                         : 1;
  return (last + words) * size_of(dtype[operand]);
}

MonoidInfo describe(Fold fold, Dtype element, const Program* program, bool wide_index, bool masked,
                    bool segmented) {
  const auto measure = []<class M, class, Fold>() {
    return MonoidInfo{M::kLaws,
                      M::kTraits,
                      kInputsOf<M>,
                      sizeof(Scalar<typename M::Value>),
                      sizeof(typename M::Value),
                      sizeof(typename M::Index),
                      sizeof(typename M::State)};
  };
  MonoidInfo info = is_own(fold) ? describe_own(*program, wide_index)
                    : wide_index ? with_monoid<GpuTarget<i64>>(fold, element, measure)
                                 : with_monoid<GpuTarget<i32>>(fold, element, measure);
  // Each wrapper appends an Index, and the struct is padded to its widest member.
  const int alignment = std::max(info.scalar_bytes, info.index_bytes);
  for (const bool wrapped : {masked, segmented}) {
    if (wrapped)
      info.state_bytes = static_cast<int>(round_up(info.state_bytes, alignment)) + alignment;
  }
  return info;
}

}  // namespace lanefold::plan
