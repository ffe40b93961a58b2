// All that a GPU plan depends on in a problem, as bytes to look the plan up by.
#pragma once

#include <string>

#include "plan/problem.h"

namespace lanefold::plan {

// Replaces the contents of `signature`, and reuses its memory. Of an address, only the alignment
// counts.
void write_signature(const Problem& problem, std::string& signature);

}  // namespace lanefold::plan
