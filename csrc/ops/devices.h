// From torch's devices to the back ends.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>

#include "plan/problem.h"

namespace lanefold::ops {

struct Backend {
  const char* name;
  c10::DispatchKey key;
};
inline constexpr std::array kBackends{Backend{"cpu", c10::DispatchKey::CPU},
                                      Backend{"cuda", c10::DispatchKey::CUDA},
                                      Backend{"mps", c10::DispatchKey::MPS}};

void run_on(c10::Device device, const plan::Problem& problem);

// Sets a constant of plan/device.h for the first CUDA device, and returns what it was. This is for
// benchmarks/tune.py: it changes bits, and is not safe beside running calls.
int64_t tune(const std::string& constant, int64_t value);

}  // namespace lanefold::ops
