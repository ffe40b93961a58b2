// From a call's tensors to a problem, which a back end then solves.
#pragma once

#include "ops/call.h"

namespace lanefold::ops {

// Fills the results, which are followed by the state if that is wanted. The input is not empty.
void fold(const Call& call, const Tensors& results);

}  // namespace lanefold::ops
