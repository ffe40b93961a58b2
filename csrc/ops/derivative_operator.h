// `_derivatives`: a call's gradients and tangents, as one operator with derivatives of its own.
//
// Left to itself, autograd would differentiate each step of a formula, and the derivative of a step
// may leave the range where the second derivative does not. It would also sum each broadcast in an
// order that follows the thread count. Below this operator nothing is differentiated or batched, so
// the formulas can take their quickest paths too.
#pragma once

#include <torch/library.h>

#include "ops/derivatives.h"

namespace lanefold::ops {

void define_derivatives(torch::Library& library);

// Whether a backward pass that reads these tensors should go through the operator.
bool needs_operator(const Linearisation& call, at::TensorList saved, at::TensorList gradients);

// These stand in for `find_gradients` and `find_tangents`.
Variables gradients_by_operator(const Linearisation& call, const Point& point,
                                at::TensorList gradients, Wanted wanted);
Tensors tangents_by_operator(const Linearisation& call, const Point& point, const Variables& steps);

}  // namespace lanefold::ops
