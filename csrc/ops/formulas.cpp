// Chooses the formulas for a call's derivatives.
//
// The Jacobian of most scans is a linear recurrence, and that of a running extreme is a selection.
// A reduction's is a slope for each element, and one for the initial value. Each reduction gives
// only those, and both directions follow.
#include "ops/running_extreme.h"
#include "ops/running_product.h"
#include "ops/running_sum.h"
#include "ops/shard_scans.h"
#include "ops/shard_slopes.h"
#include "ops/slope_changes.h"
#include "ops/small_slopes.h"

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

std::unique_ptr<Reduction> slopes_of(const Linearisation& call, const Point& point,
                                     at::TensorList gradients, size_t k) {
  // The mean that comes with a variance has small ones.
  if (!call.has_any_slopes() || k > 0)
    return std::make_unique<SmallSlopes>(call, point, gradients, k);
  if (call.is_shard) return std::make_unique<ShardSlopes>(call, point, gradients);
  return std::make_unique<AnySlopes>(call, point, gradients, k);
}

}  // namespace

Variables find_gradients(const Linearisation& call, const Point& point, at::TensorList gradients,
                         Wanted wanted) {
  if (call.op.is_scan()) return scan_gradients(call, point, gradients, wanted);
  Variables total;
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (!gradients[k].defined()) continue;
    const Variables found = slopes_of(call, point, gradients, k)->gradients(gradients[k], wanted);
    total = {plus(total.input, found.input), {}, plus(total.initial, found.initial)};
  }
  return total;
}

Tensors find_tangents(const Linearisation& call, const Point& point, const Variables& steps) {
  if (call.op.is_scan()) return scan_tangents(call, point, steps);
  Tensors changes;
  for (size_t k = 0; k < point.results.size() && point.results[k].scalar_type() != at::kLong; ++k)
    changes.push_back(slopes_of(call, point, {}, k)->tangent(steps));
  return changes;
}

Variables find_gradient_changes(const Linearisation& call, const Point& point,
                                at::TensorList gradients, Wanted wanted, const Variables& along) {
  if (call.op.is_scan())
    return RunningProduct(call, point).gradient_changes(gradients, along, wanted);
  if (!gradients[0].defined()) return {};
  return SlopeChanges(call, point).gradient_changes(gradients[0], along, wanted);
}

Tensors find_tangent_changes(const Linearisation& call, const Point& point, const Variables& steps,
                             const Variables& along) {
  if (call.op.is_scan()) return RunningProduct(call, point).tangent_changes(steps, along);
  return {SlopeChanges(call, point).tangent_change(steps, along)};
}

Tensors summary_of(const Linearisation& call, const Point& point) {
  Tensors summary;
  for (size_t k = 0; k < point.results.size(); ++k)
    summary.append(slopes_of(call, point, {}, k)->summary());
  return summary;
}

}  // namespace lanefold::ops
