#include "plan/stand_in.h"

#include <sstream>

#include "plan/program.h"

namespace lanefold::plan {
namespace {

// A probe has an element this large about once in a thousand.
constexpr int kRareSize = 10;

std::string math(Dtype dtype) { return std::string("Math<L, ") + name_of(dtype) + ">::"; }
std::string logic(Dtype dtype) { return std::string("Logic<L, ") + name_of(dtype) + ">::"; }
std::string at(size_t k, const char* tuple) {
  return "at<" + std::to_string(k) + ">(" + tuple + ")";
}

// `part(k)` for each k below `count`, with commas between.
template <class Part>
std::string list(size_t count, Part part) {
  std::string text;
  for (size_t k = 0; k < count; ++k) text.append(k > 0 ? ", " : "").append(part(k));
  return text;
}

// Each field is an input, or 1 where an odd number of the later inputs are 0. The last field of a
// monoid is a flag, which here marks a rare element.
std::string map_body(const Program& program) {
  std::ostringstream out;
  out << "auto odd = " << math(Dtype::kBool) << "from_bits(0);\n";
  for (size_t k = 1; k < program.inputs.size(); ++k) {
    out << "odd = " << math(Dtype::kBool) << "bitwise_xor(odd, " << logic(program.inputs[k])
        << "eq(" << at(k, "x") << ", " << math(program.inputs[k]) << "from_bits(0)));\n";
  }
  const auto field = [&](size_t k) {
    const Dtype dtype = program.fields[k];
    if (program.results > 0 && k + 1 == program.fields.size()) {
      return logic(Dtype::kInt) + "le(" + math(Dtype::kInt) + "from_bits(" +
             std::to_string(kRareSize) + "), " + math(Dtype::kInt) + "abs(" + math(Dtype::kInt) +
             "to(at<0>(x))))";
    }
    return logic(dtype) + "where(odd, " + math(dtype) + "to(odd), " + math(dtype) + "to(" +
           at(k % program.inputs.size(), "x") + "))";
  };
  out << "return tuple_of(" << list(program.fields.size(), field) << ");";
  return out.str();
}

// Each field is a sum. If the program does not commute, the stand-in must not either, so its sums
// restart at each rare element.
std::string combine_body(const Program& program) {
  const size_t flag = program.fields.size() - 1;
  const auto field = [&](size_t k) {
    const Dtype dtype = program.fields[k];
    const std::string sum = math(dtype) + "add(" + at(k, "a") + ", " + at(k, "b") + ")";
    return program.commutes
               ? sum
               : logic(dtype) + "where(" + at(flag, "b") + ", " + at(k, "b") + ", " + sum + ")";
  };
  return "return tuple_of(" + list(program.fields.size(), field) + ");";
}

// See monoids/program.h.
const Program& stand_in_for(const Program& program) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  const auto types = [](const std::vector<Dtype>& dtypes) {
    return "Types<" + list(dtypes.size(), [&](size_t k) { return name_of(dtypes[k]); }) + ">;\n";
  };
  const auto function = [&](const char* signature, const std::string& body) {
    out << "template <class L>\nstatic LF_FN Values<L, Fields> " << signature << " {\n"
        << body << "\n}\n";
  };
  out << std::boolalpha << "struct UserProgram {\n"
      << "using Inputs = " << types(program.inputs) << "using Numbers = Types<>;\n"
      << "using Fields = " << types(program.fields) << "LF_CONST int kResults = " << program.results
      << ";\n"
      << "LF_CONST bool kCommutes = " << program.commutes << ";\n"
      << "LF_CONST bool kWide = " << program.wide << ";\n";
  function("map(Values<L, Inputs> x, Values<L, Numbers> n)", map_body(program));
  if (program.results > 0) {
    function("identity()", "return Fields::from_words<L>({}, Fields::Each{});");
    function("combine(Values<L, Fields> a, Values<L, Fields> b)", combine_body(program));
  }
  out << "};\n";
  Program stand_in = program;
  stand_in.source = out.str();
  stand_in.numbers.clear();
  return Program::of(stand_in.source, [&] { return stand_in; });
}

}  // namespace

KernelSpecs with_stand_in(KernelSpecs specs) {
  for (KernelSpec& spec : specs) {
    if (spec.program != nullptr) spec.program = &stand_in_for(*spec.program);
  }
  return specs;
}

}  // namespace lanefold::plan
