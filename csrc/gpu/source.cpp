#include "gpu/source.h"

#include <sstream>

namespace lanefold::gpu {
namespace {

#define LF_FIRST_WORD(first, ...) #first,
#define LF_SECOND_WORD(first, second) #second,
constexpr const char* kKernelStructs[] = {LF_KERNELS(LF_FIRST_WORD)};
constexpr const char* kKernelNames[] = {LF_KERNELS(LF_SECOND_WORD)};
constexpr const char* kFoldNames[] = {LF_FOLDS(LF_FIRST_WORD)};
constexpr const char* kDtypeNames[] = {LF_DTYPES(LF_FIRST_WORD)};
constexpr const char* kTypeNames[] = {LF_DTYPES(LF_SECOND_WORD)};
#undef LF_FIRST_WORD
#undef LF_SECOND_WORD
constexpr const char* kOperandNames[] = {"Input", "First", "Second"};
constexpr const char* kAccessNames[] = {"kAbsent", "kAlong", "kAcross", "kFlat", "kUnaligned"};
constexpr const char* kScheduleNames[] = {"kStream", "kSplit", "kRescan", "kSinglePass"};

template <class Enum>
const char* name(const char* const* names, Enum value) {
  return names[static_cast<int>(value)];
}

}  // namespace

std::string kernel_name(const plan::KernelSpec& spec) {
  return std::string("lanefold_") + name(kKernelNames, spec.kernel) + "_" +
         name(kFoldNames, spec.fold) + "_" + name(kDtypeNames, spec.element);
}

std::string entry_source(const plan::KernelSpec& spec) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << std::boolalpha << "using namespace lanefold;\nstruct Config {\n";
  const auto alias = [&](const std::string& alias, const std::string& type) {
    out << "  using " << alias << " = " << type << ";\n";
  };
  const auto constant = [&](const char* type, const std::string& constant, auto value) {
    out << "  LF_CONST " << type << " k" << constant << " = " << value << ";\n";
  };

  alias("Element", name(kTypeNames, spec.element));
  alias("Index", spec.wide_index ? "i64" : "i32");
  alias("Monoid",
        std::string("Monoids<Element, GpuTarget<Index>>::") + name(kFoldNames, spec.fold));
  for (int operand = 0; operand < kOperands; ++operand) {
    const std::string prefix = kOperandNames[operand];
    alias(prefix, name(kTypeNames, spec.dtype[operand]));
    constant("Access", prefix + "Access", name(kAccessNames, spec.access[operand]));
    constant("int", prefix + "Pack", spec.pack[operand]);
  }
  constant("Schedule", "Schedule", name(kScheduleNames, spec.schedule));
  constant("bool", "Columns", spec.columns);
  constant("bool", "SeveralSlabs", spec.several_slabs);
  constant("int", "KeptRank", spec.kept_rank);
  constant("int", "AxisRank", spec.axis_rank);
  constant("int", "Threads", spec.threads);
  constant("int", "Resident", spec.resident);
  constant("int", "Team", spec.team);
  constant("int", "Items", spec.items);
  constant("int", "Rounds", spec.rounds);
  constant("int", "Levels", spec.levels);
  constant("int", "Fanout", spec.fanout);
  out << "};\nLF_ENTRY(" << kernel_name(spec) << ", " << name(kKernelStructs, spec.kernel)
      << ", Config)\n";
  return out.str();
}

}  // namespace lanefold::gpu
