// A small problem that the kernels of a large one can solve too, so that they can be checked.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// Its operands are dense, and have no data yet. Its dims are as the kernels need them, so it must
// not be simplified for the GPU.
Problem make_probe(const KernelSpecs& specs, const Problem& problem);

}  // namespace lanefold::plan
