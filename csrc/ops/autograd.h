// Autograd kernels, built as torch's generated ones are: a Node, and forward tangents. Unlike a
// torch::autograd::Function, these work in forward mode and under torch.func.
#pragma once

#include <torch/library.h>

#include "ops/operators.h"

namespace lanefold::ops {

torch::CppFunction autograd_kernel(const Operator& op, const c10::FunctionSchema& schema);

}  // namespace lanefold::ops
