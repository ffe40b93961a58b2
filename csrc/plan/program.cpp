#include "plan/program.h"

#include <mutex>
#include <unordered_map>

namespace lanefold::plan {

const Program& Program::of(const std::string& source, const std::function<Program()>& describe) {
  static std::mutex mutex;
  static auto& programs = *new std::unordered_map<std::string, Program>;
  const std::scoped_lock lock(mutex);
  const auto known = programs.find(source);
  return (known != programs.end() ? known : programs.emplace(source, describe()).first)->second;
}

}  // namespace lanefold::plan
