// The derivatives of scans. Most have a linear recurrence for a Jacobian. An extreme's selects.
#include "ops/running_extreme.h"
#include "ops/running_product.h"
#include "ops/running_sum.h"
#include "ops/shard_scans.h"

namespace lanefold::ops {
namespace {

bool has_gains(const Linearisation& call) {
  return call.op.typing == Typing::kGated || call.fold == Fold::kCumprod;
}

Variables scan_gradients(const Linearisation& call, const Point& point, at::TensorList gradients,
                         Wanted wanted) {
  if (call.is_shard) {
    return (has_gains(call) ? ShardProduct::gradients_of : gradients_of_shard_sum)(
        call, point, gradients[0], wanted);
  }
  if (call.op.typing == Typing::kInputs)
    return RunningExtreme(call, point).gradients(gradients, wanted);
  if (has_gains(call)) return RunningProduct(call, point).gradients(gradients, wanted);
  return RunningSum(call, point).gradients(gradients, wanted);
}

Tensors scan_tangents(const Linearisation& call, const Point& point, const Variables& steps) {
  if (call.op.typing == Typing::kInputs) return RunningExtreme(call, point).tangents(steps);
  if (has_gains(call)) return RunningProduct(call, point).tangents(steps);
  return RunningSum(call, point).tangents(steps);
}

Variables scan_gradient_changes(const Linearisation& call, const Point& point,
                                at::TensorList gradients, const Variables& along, Wanted wanted) {
  return RunningProduct(call, point).gradient_changes(gradients, along, wanted);
}

Tensors scan_tangent_changes(const Linearisation& call, const Point& point, const Variables& steps,
                             const Variables& along) {
  return RunningProduct(call, point).tangent_changes(steps, along);
}

}  // namespace

const Formulas kScanFormulas{scan_gradients, scan_tangents, scan_gradient_changes,
                             scan_tangent_changes};

}  // namespace lanefold::ops
