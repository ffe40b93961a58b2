// A map of several inputs and perhaps a monoid, as C++ source. See monoids/program.h.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/types.h"

namespace lanefold::plan {

struct Program {
  // Each source is described once, and its program lasts as long as the process.
  static const Program& of(const std::string& source, const std::function<Program()>& describe);

  std::string source;  // defines `UserProgram`, which the members below must agree with
  std::vector<Dtype> inputs;
  std::vector<Dtype> numbers;
  std::vector<Dtype> fields;
  int results;  // 0 if it feeds a built-in monoid
  bool commutes;
  bool wide;
};

}  // namespace lanefold::plan
