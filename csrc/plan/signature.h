// All that a GPU plan depends on in a problem, as bytes to look the plan up by.
#pragma once

#include <string>

#include "plan/problem.h"

namespace lanefold::plan {

// Overwrites `signature`, reusing its memory. It records each address's alignment only.
void write_signature(const Problem& problem, std::string& signature);

}  // namespace lanefold::plan
