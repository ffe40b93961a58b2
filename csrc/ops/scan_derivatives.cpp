// The derivatives of scans. Most have a linear recurrence for a Jacobian. An extreme's selects.
#include "ops/running_extreme.h"
#include "ops/running_product.h"
#include "ops/running_sum.h"

namespace lanefold::ops {
namespace {

bool has_gains(const Linearisation& call) {
  return call.op.typing == Typing::kGated || call.fold == Fold::kCumprod;
}

}  // namespace

Variables scan_gradients(const Linearisation& call, const Point& point, at::TensorList gradients,
                         Wanted wanted) {
  if (call.op.typing == Typing::kInputs)
    return RunningExtreme(call, point).gradients(gradients, wanted);
  if (has_gains(call)) return RunningProduct(call, point).gradients(gradients, wanted);
  return RunningSum(call, point).gradients(gradients, wanted);
}

Tensors scan_tangents(const Linearisation& call, const Point& point, const Variables& tangents) {
  if (call.op.typing == Typing::kInputs) return RunningExtreme(call, point).tangents(tangents);
  if (has_gains(call)) return RunningProduct(call, point).tangents(tangents);
  return RunningSum(call, point).tangents(tangents);
}

}  // namespace lanefold::ops
