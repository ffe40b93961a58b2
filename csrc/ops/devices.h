// From torch's devices to the back ends.
#pragma once

#include <ATen/core/Tensor.h>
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

// Uninitialised, from torch's allocator.
at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);

// Whether the CPU back end serves this device, and whether its kernels check their own offsets.
bool runs_on_host(c10::Device device);
bool asserts(c10::Device device);

// Why the kernels cannot run on this device, or null if they can. It starts the device's runtime.
const std::string* refusal(c10::Device device);

// How the device's back end stores the problem's opaque states.
plan::StateLayout state_layout(c10::Device device, const plan::Problem& problem);

void solve_on(c10::Device device, const plan::Problem& problem);

// Sets a constant of plan/device.h for the first CUDA device, and returns what it was. This is for
// benchmarks/tune.py: it changes bits, and is not safe beside running calls.
int64_t tune(const std::string& constant, int64_t value);

}  // namespace lanefold::ops
