// The checks that need a call's data or storage, which tracing lacks and `Call` leaves alone.
#pragma once

#include "ops/call.h"

namespace lanefold::ops {

// Throws if a tensor reaches past its storage, if the offsets are bad, or if an initial value is
// out of range. A GPU that can assert does so instead, for what lies in its memory.
void check_data(const Call& call);

// An initial value that `check_data` has passed, in the type that the fold is carried in.
at::Tensor initial_value(const Call& call, const at::Tensor& initial);

}  // namespace lanefold::ops
