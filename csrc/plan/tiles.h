// The shape of a staged tile, and how each operand gets in or out of it. See kernels/stage.h.
#pragma once

#include "plan/kernels.h"

namespace lanefold::plan {

// A tile takes this many interleaved lines whole, so that it is one stretch of memory.
inline constexpr int kNarrowInner = 64;

// Completes a spec for `Scan` or `ReduceTiles`, but for its schedule.
void shape_tile(KernelSpec& spec, const Problem& problem, const Device& device);

}  // namespace lanefold::plan
