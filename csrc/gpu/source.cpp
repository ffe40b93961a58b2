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
constexpr const char* kOperandNames[] = {"Input",  "First", "Second", "State",  "Gain",
                                         "Weight", "Flags", "Seed",   "Offsets"};
constexpr const char* kAccessNames[] = {"kAbsent", "kAlong",    "kAcross",    "kFlat", "kUnaligned",
                                        "kDirect", "kConstant", "kImmediate", "kEnds"};
constexpr const char* kImageNames[] = {"kPaddedRows", "kWideColumns", "kDense"};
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
  alias("Fold", std::string("Monoids<Element, GpuTarget<Index>>::") + name(kFoldNames, spec.fold));
  out << "  using Monoid = Wrapped<Fold, " << spec.masked << ", " << spec.segmented << ">;\n";
  for (const Operand operand : plan::kAllOperands) {
    out << "  using " << kOperandNames[operand] << " = Port<"
        << name(kTypeNames, spec.dtype[operand]) << ", k" << kOperandNames[operand] << ", "
        << name(kAccessNames, spec.access[operand]) << ", " << int{spec.pack[operand]} << ">;\n";
  }
  constant("Schedule", "Schedule", name(kScheduleNames, spec.schedule));
  constant("bool", "Columns", spec.columns);
  constant("bool", "Reverse", spec.reverse);
  constant("bool", "Exclusive", spec.exclusive);
  constant("bool", "IgnoresNan", spec.ignores_nan);
  constant("Image", "Image", name(kImageNames, spec.image));
  constant("bool", "Transposes", spec.transposes);
  constant("bool", "FirstInPlace", spec.first_in_place);
  constant("bool", "SecondInPlace", spec.second_in_place);
  constant("int", "StagedLines", spec.staged_lines);
  constant("int", "KeptRank", spec.kept_rank);
  constant("int", "AxisRank", spec.axis_rank);
  constant("int", "Threads", spec.threads);
  constant("int", "Resident", spec.resident);
  constant("int", "Team", spec.team);
  constant("int", "Items", spec.items);
  constant("int", "Batch", spec.batch);
  constant("int", "Rounds", spec.rounds);
  constant("int", "Levels", spec.levels);
  constant("int", "Fanout", spec.fanout);
  out << "};\nLF_ENTRY(" << kernel_name(spec) << ", " << name(kKernelStructs, spec.kernel)
      << ", Config)\n";
  return out.str();
}

}  // namespace lanefold::gpu
