// Operands for the known-answer check, on which any sound grouping gives nearly the same results.
#pragma once

#include <vector>

#include "plan/problem.h"

namespace lanefold::ops {

// The first `count` elements of an operand that a probe reads, with two numbers for a complex one.
// A `hard` input has NaN or, if it cannot, an extreme that is tied many times.
std::vector<double> make_values(const plan::Problem& probe, Operand operand, i64 count, bool hard);

// Whether a hard input has NaN.
bool takes_nan(const plan::Problem& probe);

}  // namespace lanefold::ops
