// A probe is a small problem that a call's kernels can also solve, for the known-answer check.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// The device to plan a probe for. Its blocks take all the lines that they have room for.
Device for_probes(Device device);

// Any program in `specs` must already be its stand-in. The probe's operands are dense, and have no
// data yet. Its dims are as the kernels need them, so it must not be simplified for the GPU. A
// kernel with `any_team` gets its largest team if `fills`, and otherwise the team of `problem`.
Problem make_probe(const KernelSpecs& specs, const Problem& problem, const Device& device,
                   bool fills);

}  // namespace lanefold::plan
