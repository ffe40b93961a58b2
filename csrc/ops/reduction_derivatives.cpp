// A reduction's Jacobian is a slope for each element, and one for the initial value. Each operator
// gives only those, and both directions follow.
#include "ops/shard_slopes.h"
#include "ops/slope_changes.h"
#include "ops/small_slopes.h"

namespace lanefold::ops {
namespace {

std::unique_ptr<Reduction> slopes_of(const Linearisation& call, const Point& point,
                                     at::TensorList gradients, size_t k) {
  // The mean that comes with a variance has small ones.
  if (!call.has_any_slopes() || k > 0)
    return std::make_unique<SmallSlopes>(call, point, gradients, k);
  if (call.is_shard) return std::make_unique<ShardSlopes>(call, point, gradients);
  return std::make_unique<AnySlopes>(call, point, gradients, k);
}

Variables reduction_gradients(const Linearisation& call, const Point& point,
                              at::TensorList gradients, Wanted wanted) {
  Variables total;
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (!gradients[k].defined()) continue;
    const Variables found = slopes_of(call, point, gradients, k)->gradients(gradients[k], wanted);
    total = {plus(total.input, found.input), {}, plus(total.initial, found.initial)};
  }
  return total;
}

Tensors reduction_tangents(const Linearisation& call, const Point& point, const Variables& steps) {
  Tensors changes;
  for (size_t k = 0; k < point.results.size() && point.results[k].scalar_type() != at::kLong; ++k)
    changes.push_back(slopes_of(call, point, {}, k)->tangent(steps));
  return changes;
}

Variables reduction_gradient_changes(const Linearisation& call, const Point& point,
                                     at::TensorList gradients, const Variables& along,
                                     Wanted wanted) {
  if (!gradients[0].defined()) return {};
  return SlopeChanges(call, point).gradient_changes(gradients[0], along, wanted);
}

Tensors reduction_tangent_changes(const Linearisation& call, const Point& point,
                                  const Variables& steps, const Variables& along) {
  return {SlopeChanges(call, point).tangent_change(steps, along)};
}

}  // namespace

Tensors summary_of(const Linearisation& call, const Point& point) {
  Tensors summary;
  for (size_t k = 0; k < point.results.size(); ++k)
    summary.append(slopes_of(call, point, {}, k)->summary());
  return summary;
}

const Formulas kReductionFormulas{reduction_gradients, reduction_tangents,
                                  reduction_gradient_changes, reduction_tangent_changes};

}  // namespace lanefold::ops
