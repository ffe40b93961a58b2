#pragma once

#include "plan/problem.h"

namespace lanefold::cpu {

// Solves a simplified problem whose operands are in host memory.
void solve(const plan::Problem& problem);

}  // namespace lanefold::cpu
