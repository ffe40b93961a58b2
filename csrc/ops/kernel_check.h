// The known-answer check, for a GPU on which a user may be the first to run a kernel.
#pragma once

#include <c10/core/Device.h>

#include "gpu/host.h"

namespace lanefold::ops {

// The kernels under check, and the ways to use them.
struct Examinee {
  const plan::KernelSpecs& specs;
  const plan::Device& planned_for;
  c10::Device device;
  const gpu::Host::Solver& solve;
  std::function<void()> wait;
};

// Has the kernels solve small problems like `problem`, and compares their results with those of the
// CPU back end. It waits for the device.
gpu::Verdict check_kernels(const Examinee& examinee, const plan::Problem& problem);

}  // namespace lanefold::ops
