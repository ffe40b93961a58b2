// The dispatcher keeps a stack of kernels for each operator and key, and runs the top one. Any
// library may remove its own at any time, from any depth.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace lanefold::ops {

// The kernel that was last registered for this key. Its address lasts until it is removed.
const c10::KernelFunction& top_kernel(const c10::OperatorHandle& handle, c10::DispatchKey key);

// What the operator would run without `kernel` and those above it, or null if that is the back
// end's fallback.
const c10::KernelFunction* kernel_under(const c10::KernelFunction& kernel,
                                        const c10::OperatorHandle& handle, c10::DispatchKey key);

}  // namespace lanefold::ops
