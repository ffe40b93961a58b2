// How torch.ops.lanefold behaves under tracing and autocast. The rules for vmap are in Python, as
// torch does not ship all that functorch's C++ headers include.
#pragma once

#include "ops/invocation.h"

namespace lanefold::ops {

// Results with no data, for sizes that may be symbolic.
void meta_kernel(const Invocation& invoked);

// Runs nothing, and returns the fields of `Resolved` in lanefold/_table.py.
void resolving_kernel(const Invocation& invoked);

// An `out=` overload as its plain one and a copy, for tracing.
void copying_kernel(const Invocation& invoked);

// Autograd's kernel for an `out=` overload, which as in torch refuses what needs a derivative.
void no_derivative_kernel(const Invocation& invoked);

// Calls an overload with the numbers at these indices as 0-d tensors.
void number_kernel(const Invocation& invoked, const std::string& overload,
                   const std::vector<int>& indices);

// Computes in float32, as stock does for the operators that have an autocast rule.
void autocast_kernel(const Invocation& invoked, c10::DeviceType device);

}  // namespace lanefold::ops
