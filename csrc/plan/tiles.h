// The shape of a staged tile, and how each operand gets in or out of it. See kernels/stage.h.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// A tile takes up to this many interleaved lines whole, so that it is contiguous in memory.
inline constexpr int kNarrowInner = 64;

// Fills in everything but the schedule of a spec for `Scan` or `ReduceTiles`.
void shape_tile(KernelSpec& spec, const Problem& problem, const Device& device);

}  // namespace lanefold::plan
