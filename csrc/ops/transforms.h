// How torch.ops.lanefold behaves under tracing and autocast. The rules for vmap are in Python, as
// torch does not ship all that functorch's C++ headers include.
#pragma once

#include <torch/library.h>

#include "ops/operators.h"

namespace lanefold::ops {

// Results with no data, for sizes that may be symbolic.
torch::CppFunction meta_kernel(const Operator& op, const c10::FunctionSchema& schema);

// Runs nothing, and returns the fields of `Resolved` in lanefold/_table.py.
torch::CppFunction resolving_kernel(const Operator& op, const c10::FunctionSchema& schema);

// An `out=` overload as its plain one and a copy, for tracing.
torch::CppFunction copying_kernel(const Operator& op, const c10::FunctionSchema& schema);

// Autograd's kernel for an `out=` overload, which as in torch refuses what needs a derivative.
torch::CppFunction no_derivative_kernel(const Operator& op, const c10::FunctionSchema& schema);

// Calls an overload with the numbers at these indices as 0-d tensors.
torch::CppFunction number_kernel(const std::string& overload, const std::vector<int>& indices);

// Computes in float32, as stock does for the operators that have an autocast rule.
torch::CppFunction autocast_kernel(const c10::FunctionSchema& schema, c10::DeviceType device);

}  // namespace lanefold::ops
