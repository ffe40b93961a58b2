// The loops for a user's program, which are compiled on first use.
#pragma once

#include "cpu/kernels.h"

namespace lanefold::cpu {

// A built-in monoid folds elements of `held`, which may be wider than the problem's dtype. A
// group's lines must lie along the last kept dim. Unless `gathered`, a block's positions must lie
// along the last dim of the axis.
const Kernels& program_kernels(const plan::Problem& problem, plan::Dtype held, bool wrapped,
                               bool gathered);

}  // namespace lanefold::cpu
