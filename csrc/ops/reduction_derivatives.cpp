// A reduction's Jacobian is a slope for each element, and one for the initial value. Each operator
// gives only those, and both directions follow.
#include "ops/any_slopes.h"
#include "ops/small_slopes.h"

namespace lanefold::ops {
namespace {

std::unique_ptr<Reduction> slopes_of(const Linearisation& call, const Point& point,
                                     at::TensorList gradients, size_t k) {
  if (call.fold == Fold::kProd || (call.fold == Fold::kMoments && k == 0) ||
      call.fold == Fold::kLogsumexp || call.fold == Fold::kNorm2 || call.fold == Fold::kNormP)
    return std::make_unique<AnySlopes>(call, point, gradients, k);
  return std::make_unique<SmallSlopes>(call, point, gradients, k);
}

}  // namespace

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

Tensors reduction_tangents(const Linearisation& call, const Point& point,
                           const Variables& tangents) {
  Tensors changes;
  for (size_t k = 0; k < point.results.size() && point.results[k].scalar_type() != at::kLong; ++k)
    changes.push_back(slopes_of(call, point, {}, k)->tangent(tangents));
  return changes;
}

}  // namespace lanefold::ops
