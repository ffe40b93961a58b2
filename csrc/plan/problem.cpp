#include "plan/problem.h"

#include <algorithm>
#include <limits>

#include "plan/arithmetic.h"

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
void merge(Dims& dims) {
  int rank = 0;
  for (const Dim& dim : dims) {
    if (dim.size == 1) continue;
    Dim* const merged = dims.begin();
    const bool joins = rank > 0 && std::ranges::equal(merged[rank - 1].stride, dim.stride,
                                                      [&](i64 outer, i64 inner) {
                                                        return outer == inner * dim.size;
                                                      });
    if (joins) {
      merged[rank - 1] = {merged[rank - 1].size * dim.size, dim.stride};
    } else {
      merged[rank++] = dim;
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
    if (problem.kept[d].stride[kInput] != expected) return false;
    expected *= problem.kept[d].size;
  }
  return true;
}

}  // namespace

i64 Dims::count() const {
  i64 count = 1;
  for (const Dim& dim : *this) count *= dim.size;
  return count;
}

PerOperand<i64> Dims::offsets(i64 index) const {
  PerOperand<i64> offsets{};
  for (int d = rank_ - 1; d >= 0 && index > 0; --d) {
    const i64 outer = index < dims_[d].size ? 0 : index / dims_[d].size;
    const i64 step = index - outer * dims_[d].size;
    for (int operand = 0; operand < kOperands; ++operand) {
      offsets[operand] += step * dims_[d].stride[operand];
    }
    index = outer;
  }
  return offsets;
}

void Problem::add_dim(const Dim& dim, bool folded) {
  if (dim.size > 1) (folded ? axis : kept).push_back(dim);
}

void Problem::simplify() {
  const auto lines_adjoin = [&](Operand operand) {
    return nearest(kept, operand) < nearest(axis, operand);
  };
  // A scan's output is as large as its input, and columns suit both if either is laid out so. The
  // layout decides the grouping, so for a contiguous batch it must be that of a lone row.
  const bool output_leads = is_scan() && lines_adjoin(kFirst) && !is_contiguous_rows(*this);
  columns = output_leads || lines_adjoin(kInput);
  sort_by_memory(kept, output_leads ? kFirst : kInput);

  // Positions count in the order of the dims as given.
  if (axis.rank() > 1 && !is_scan() && !(describe(fold, element).laws & kIndexed)) {
    sort_by_memory(axis, kInput);
  }
  merge(kept);
  merge(axis);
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
  return (last + 1) * size_of(dtype[operand]);
}

MonoidInfo describe(Fold fold, Dtype element, bool wide_index, bool masked, bool segmented) {
  const auto measure = []<class M, class, Job>() {
    return MonoidInfo{M::kLaws, sizeof(Scalar<typename M::Value>), sizeof(typename M::Value),
                      sizeof(typename M::Index), sizeof(typename M::State)};
  };
  MonoidInfo info = wide_index ? with_monoid<GpuTarget<i64>>(fold, element, measure)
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
