#include "gpu/source.h"

#include <sstream>

#include "plan/program.h"

namespace lanefold::gpu {
namespace {

#define LF_FIRST_WORD(first, ...) #first,
#define LF_SECOND_WORD(first, second) #second,
constexpr const char* kKernelStructs[] = {LF_KERNELS(LF_FIRST_WORD)};
constexpr const char* kKernelNames[] = {LF_KERNELS(LF_SECOND_WORD)};
constexpr const char* kDtypeNames[] = {LF_DTYPES(LF_FIRST_WORD)};
#undef LF_FIRST_WORD
#undef LF_SECOND_WORD
constexpr const char* kOperandNames[] = {"Input", "First",   "Second", "Final",
                                         "Flags", "Initial", "Offsets"};
constexpr const char* kAccessNames[] = {"kAbsent", "kAlong",    "kAcross",    "kFlat", "kUnaligned",
                                        "kDirect", "kConstant", "kImmediate", "kEnds", "kOpaque"};
constexpr const char* kImageNames[] = {"kPaddedRows", "kWideColumns", "kDense"};
constexpr const char* kScheduleNames[] = {"kStream", "kSplit", "kRescan", "kSinglePass"};

template <class Enum>
const char* name(const char* const* names, Enum value) {
  return names[static_cast<int>(value)];
}

constexpr const char* kProgramLibrary =
#include "program_library.inc"  // written by setup.py
    ;

std::string port(const plan::KernelSpec& spec, Operand operand) {
  const std::string which = operand < kMoreInputs ? std::string("k") + kOperandNames[operand]
                                                  : "Operand(" + std::to_string(operand) + ")";
  return std::string("Port<") + name_of(spec.dtype[operand]) + ", " + which + ", " +
         name(kAccessNames, spec.access[operand]) + ", " + std::to_string(spec.pack[operand]) +
         ((spec.ahead >> operand & 1) != 0 ? ", true>" : ">");
}

bool takes_program(const plan::KernelSpec& spec) {
  return spec.program != nullptr || spec.inputs > 1;
}

// See kernels/program.h.
std::string port_or_ports(const plan::KernelSpec& spec, Operand operand) {
  const auto ports = [&](Operand (*nth)(int), int count) {
    std::string list;
    for (int k = 0; k < count; ++k) list.append(k > 0 ? ", " : "").append(port(spec, nth(k)));
    return "Ports<" + list + ">";
  };
  if (operand == kInput && takes_program(spec)) return ports(plan::input_operand, spec.inputs);
  if (!is_own(spec.fold) || operand == kFlags || operand == kOffsets) return port(spec, operand);
  if (operand == kInitial || operand == kFinal) return "Packed<" + port(spec, operand) + ">";
  return ports(plan::result_operand, operand == kFirst ? spec.program->results : 0);
}

}  // namespace

std::string kernel_name(const plan::KernelSpec& spec) {
  return std::string("lanefold_") + name(kKernelNames, spec.kernel) + "_" + name_of(spec.fold) +
         "_" + name(kDtypeNames, spec.element);
}

std::string entry_source(const plan::KernelSpec& spec) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  const plan::Program* program = spec.program;
  out << std::boolalpha << (takes_program(spec) ? kProgramLibrary : "")
      << "using namespace lanefold;\n"
      << (program != nullptr ? program->source : "") << "struct Config {\n";
  const auto alias = [&](const std::string& alias, const std::string& type) {
    out << "  using " << alias << " = " << type << ";\n";
  };
  const auto constant = [&](const char* type, const std::string& constant, auto value) {
    out << "  LF_CONST " << type << " k" << constant << " = " << value << ";\n";
  };

  if (takes_program(spec)) alias("Program", program != nullptr ? "UserProgram" : "Zip");
  alias("Element", name_of(spec.element));
  alias("Index", spec.wide_index ? "i64" : "i32");
  alias("Fold", is_own(spec.fold)
                    ? "Own<Program, ScalarLanes, Index>"
                    : std::string("Monoids<Element, GpuTarget<Index>>::") + name_of(spec.fold));
  out << "  using Monoid = Wrapped<Fold, " << spec.masked << ", " << spec.segmented << ">;\n";
  for (const Operand operand : plan::operands_of(nullptr, 1)) {
    alias(kOperandNames[operand], port_or_ports(spec, operand));
  }
  const size_t operands = plan::operands_of(program, spec.inputs).size();
  constant("int", "Operands", operands);
  constant("int", "Numbers", program != nullptr ? program->numbers.size() : 0);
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
  constant("bool", "AnyTeam", spec.any_team);
  constant("int", "Items", spec.items);
  constant("int", "Batch", spec.batch);
  constant("int", "Rounds", spec.rounds);
  constant("int", "Levels", spec.levels);
  constant("int", "Fanout", spec.fanout);
  out << "};\n#define LF_SLOTS(X)";
  for (size_t slot = 0; slot <= operands; ++slot) out << " X(" << slot << ")";
  out << "\nLF_ENTRY(" << kernel_name(spec) << ", " << name(kKernelStructs, spec.kernel)
      << ", Config)\n";
  return out.str();
}

}  // namespace lanefold::gpu
