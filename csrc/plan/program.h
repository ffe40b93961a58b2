// A user's functions, as source. See monoids/program.h.
#pragma once

#include <string>
#include <vector>

#include "plan/types.h"

namespace lanefold::plan {

struct Program {
  // There is one for each text, and it lasts as long as the process. Throws std::invalid_argument.
  static const Program& of(const std::string& source);

  std::string source;
  std::vector<Dtype> inputs;
  std::vector<Dtype> numbers;
  std::vector<Dtype> fields;
  int results;  // 0 if it feeds a built-in monoid
  bool commutes;
  bool wide;
};

}  // namespace lanefold::plan
