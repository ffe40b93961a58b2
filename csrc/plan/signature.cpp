#include "plan/signature.h"

#include <cstdint>
#include <cstring>

#include "plan/access.h"

namespace lanefold::plan {

void write_signature(const Problem& problem, std::string& signature) {
  // An operand writes at most a tag, a number and its strides. The other fields fit in one Dim.
  const size_t rank = problem.kept.rank() + problem.axis.rank();
  signature.resize((problem.operands().size() + 1) * (rank + 4) * sizeof(i64) + sizeof(Dim) +
                   problem.numbers.size_bytes());
  char* end = signature.data();
  const auto add_bytes = [&](const void* data, size_t bytes) {
    std::memcpy(end, data, bytes);
    end += bytes;
  };
  const auto add = [&](const auto&... values) { (add_bytes(&values, sizeof(values)), ...); };

  add(problem.fold, problem.element, problem.dtype, problem.parameter, problem.variant,
      problem.counts, problem.reverse, problem.exclusive, problem.ignores_nan, problem.columns,
      problem.ahead, problem.opaque, problem.wrapped, problem.segments,
      reinterpret_cast<std::uintptr_t>(problem.program), problem.lead, problem.kept.rank(),
      problem.axis.rank());
  for (const i64 number : problem.numbers) add(number);
  for (const Dims* dims : {&problem.kept, &problem.axis}) {
    for (const Dim& dim : *dims) add(dim.size);
  }
  for (const Operand operand : problem.operands()) {
    if (!problem.has(operand)) continue;
    const auto address = reinterpret_cast<std::uintptr_t>(problem.data[operand]);
    add(static_cast<u8>(operand), problem.is_number(operand), static_cast<u8>(address % kPackBytes),
        problem.segment_stride[operand]);
    if (problem.is_number(operand)) add_bytes(problem.data[operand], problem.extent(operand));
    for (const Dims* dims : {&problem.kept, &problem.axis}) {
      for (const Dim& dim : *dims) add(dim.stride[operand]);
    }
  }
  signature.resize(end - signature.data());
}

}  // namespace lanefold::plan
