#include "plan/access.h"

#include <algorithm>
#include <cstdint>

namespace lanefold::plan {

int full_pack(const Problem& problem, Operand operand) {
  return kPackBytes / size_of(problem.dtype[operand]);
}

int full_input_pack(const Problem& problem) {
  int pack = kPackBytes;
  for (int k = 0; k < problem.inputs; ++k)
    pack = std::min(pack, full_pack(problem, input_operand(k)));
  return pack;
}

i64 phase(const Problem& problem, Operand operand) {
  const auto address = reinterpret_cast<std::uintptr_t>(problem.data[operand]);
  return static_cast<i64>(address % kPackBytes) / size_of(problem.dtype[operand]);
}

bool divides_into_packs(const Dim& dim, Operand operand, int pack) {
  return dim.stride[operand] == 1 && dim.size % pack == 0;
}

bool has_aligned_packs(const Problem& problem, const Dim& dim, Operand operand, int pack) {
  const auto keeps_alignment = [&](const Dim& other) {
    return &other == &dim || other.stride[operand] % pack == 0;
  };
  return divides_into_packs(dim, operand, pack) && phase(problem, operand) % pack == 0 &&
         std::ranges::all_of(problem.kept, keeps_alignment) &&
         std::ranges::all_of(problem.axis, keeps_alignment);
}

bool is_dense(const Problem& problem, Operand operand) {
  if (problem.axis.rank() > 1) return false;
  i64 expected = 1;
  const auto follows = [&](const Dim& dim) {
    const bool adjoins = dim.size == 1 || dim.stride[operand] == expected;
    expected *= dim.size;
    return adjoins;
  };
  int d = problem.kept.rank() - 1;
  if (problem.columns && !follows(problem.kept[d--])) return false;
  if (!follows(problem.axis.back())) return false;
  for (; d >= 0; --d) {
    if (!follows(problem.kept[d])) return false;
  }
  return true;
}

}  // namespace lanefold::plan
