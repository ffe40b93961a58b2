// The known-answer check, for a GPU on which a user may be the first to run a kernel.
#pragma once

#include <c10/core/Device.h>

#include <functional>

#include "plan/kernels.h"

namespace lanefold::ops {

// Has `solve` run a small problem like `problem` on the device, and throws jit::BuildError unless
// the CPU back end agrees. It waits for the device.
void check_kernels(const plan::KernelSpecs& specs, const plan::Problem& problem, c10::Device device,
                   const std::function<void(const plan::Problem&)>& solve);

}  // namespace lanefold::ops
