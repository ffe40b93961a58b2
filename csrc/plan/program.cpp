#include "plan/program.h"

#include <mutex>
#include <sstream>
#include <stdexcept>
#include <unordered_map>

namespace lanefold::plan {
namespace {

// The text from the end of `opening` to the next `closing`.
std::string between(const std::string& source, const std::string& opening, char closing) {
  const size_t at = source.find(opening);
  if (at == std::string::npos) throw std::invalid_argument("the program lacks " + opening);
  const size_t begin = at + opening.size();
  return source.substr(begin, source.find(closing, begin) - begin);
}

std::vector<Dtype> types(const std::string& source, const std::string& list) {
#define LF_NAMED(name, type) {#type, Dtype::k##name},
  const std::unordered_map<std::string, Dtype> dtypes{LF_DTYPES(LF_NAMED)};
#undef LF_NAMED
  std::vector<Dtype> found;
  std::istringstream names(between(between(source, "using " + list + " = ", ';'), "<", '>'));
  for (std::string name; std::getline(names >> std::ws, name, ',');)
    found.push_back(dtypes.at(name));
  return found;
}

Program parse(const std::string& source) {
  return {source,
          types(source, "Inputs"),
          types(source, "Numbers"),
          types(source, "Fields"),
          std::stoi(between(source, "kResults = ", ';')),
          between(source, "kCommutes = ", ';') == "true",
          between(source, "kWide = ", ';') == "true"};
}

}  // namespace

const Program& Program::of(const std::string& source) {
  return of(source, [&] { return parse(source); });
}

const Program& Program::of(const std::string& source, const std::function<Program()>& describe) {
  static std::mutex mutex;
  static auto& programs = *new std::unordered_map<std::string, Program>;
  const std::scoped_lock lock(mutex);
  const auto known = programs.find(source);
  return (known != programs.end() ? known : programs.emplace(source, describe()).first)->second;
}

}  // namespace lanefold::plan
