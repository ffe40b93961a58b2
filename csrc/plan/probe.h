// A small problem that the kernels of another can solve too, so that they can be checked.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// The device to plan a probe for. Its blocks take all the lines that they have room for.
Device for_probes(Device device);

// The kernels must have a stand-in for any program. The probe's operands are dense, and have no
// data yet. Its dims are as the kernels need them, so it must not be simplified for the GPU. With
// `fills`, a kernel that takes any team gets its largest, and otherwise the one that `problem`
// gives it.
Problem make_probe(const KernelSpecs& specs, const Problem& problem, const Device& device,
                   bool fills);

}  // namespace lanefold::plan
