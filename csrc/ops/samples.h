// Keeps one call of each shape that the swap-in serves, for `python -m lanefold run --compare`.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace lanefold::ops {

bool sampling();

// The call's arguments are on top of the stack, and its input is the only tensor.
void sample(const c10::OperatorHandle& handle, const torch::jit::Stack& stack);

}  // namespace lanefold::ops
