#pragma once

#include "ops/call.h"

namespace lanefold::ops {

// Computes a call's results, into its `out=` tensors if it has any. Throws jit::BuildError, with
// no element written, if a GPU kernel cannot be had.
Tensors execute(const Call& call);

}  // namespace lanefold::ops
