// A reduction's Jacobian is a weight for each element. A scan's is a linear recurrence,
// dy[t] = gain[t] dy[t - 1] + weight[t] dx[t]. Each operator gives only these, and both directions
// follow. Nothing divides by an element, so zeros are no special case.
#include "ops/derivatives.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/call.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using plan::Fold;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Calls torch.ops.lanefold.`name`, with defaults for the remaining arguments.
Tensor call(const char* name, torch::jit::Stack stack) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("lanefold::" + std::string(name)).c_str(), "");
  op.schema().checkAndNormalizeInputs(stack);
  op.callBoxed(stack);
  return stack[0].toTensor();
}

// 16-bit floats are differentiated in float32, and rounded once.
Tensor widened(const Tensor& x) {
  return x.is_floating_point() ? x.to(at::toOpMathType(x.scalar_type())) : x;
}

// An undefined weight is 1. A bool weight selects, so that it stops infinities too.
Tensor weighted(const Tensor& x, const Tensor& weight) {
  if (!weight.defined()) return x;
  return weight.scalar_type() == at::kBool ? at::where(weight, x, 0) : x * weight;
}

Tensor conjugate(const Tensor& x) { return x.defined() ? x.conj() : x; }

// exp(x - total), which is 0 for a term of -inf even if the total is -inf too.
Tensor share(const Tensor& x, const Tensor& total) {
  return at::where(x == -kInfinity, x.detach(), x - total).exp();
}

// x / y, or 0 where y is 0.
Tensor quotient(const Tensor& x, const Tensor& y) {
  return at::where(y == 0, 0, x / at::where(y == 0, 1, y));
}

// The operands of one call, with the results of a reduction in a shape that broadcasts.
class Point {
 public:
  Point(const Linearisation& call, const Tensor& input, at::TensorList results)
      : call_(call), results_(results) {
    if (input.defined()) x_ = widened(as_input(call.cast ? input.to(*call.cast) : input));
  }

  bool is_scan() const { return plan::job_of(call_.fold) == plan::Job::kScan; }
  Tensor as_input(const Tensor& x) const { return call_.scalar ? x.unsqueeze(0) : x; }

  Tensor broadcastable(Tensor y) const {
    if (call_.scalar || call_.keepdim || is_scan()) return as_input(y);
    for (const int64_t dim : call_.dims) y = y.unsqueeze(dim);
    return y;
  }

  Tensor reduce(const char* op, const Tensor& x) const {
    return call(op, {x, at::IntArrayRef(call_.dims), true});
  }

  // The part of a reduction's weight that a whole line shares, which is cheaper to apply apart.
  Tensor scale(size_t result) const {
    if (call_.fold == Fold::kNorm2) return quotient(at::ones_like(y(0)), y(0));
    if (call_.fold != Fold::kMoments) return {};
    const Tensor count = at::scalar_tensor(this->count(), x_.options());
    if (result == 1) return 1 / count;
    const Tensor slope = 1 / (count - call_.correction).clamp_min(0);
    return call_.op.root ? quotient(slope, y(0)) : 2 * slope;
  }

  // The rest of it.
  Tensor weight(size_t result) const {
    switch (call_.fold) {
      case Fold::kTotal: return {};
      case Fold::kNansum: return x_ == x_;
      case Fold::kProd: return product_of_others();
      case Fold::kArgmax:
      case Fold::kArgmin: return positions() == y(1);
      case Fold::kMoments: return result == 1 ? Tensor() : centred();
      case Fold::kLogsumexp: return share(x_, exact("logsumexp"));
      case Fold::kNorm0: return at::zeros_like(x_);
      case Fold::kNorm1: return x_.sgn().conj();
      case Fold::kNorm2: return x_.conj();
      case Fold::kNormP: return x_.sgn().conj() * power_of_share();
      case Fold::kNormMax:
      case Fold::kNormMin:
        return x_.sgn().conj() *
               ties(x_.abs(), reduce(call_.order > 0 ? "amax" : "amin", x_.abs()));
      default: return ties(x_, y(result));
    }
  }

  // What weighting by a chosen position comes to, without a pass to find it.
  Tensor scattered(const Tensor& gradient) const {
    return gradient.new_zeros_symint(call_.sizes).scatter(call_.dims[0], y(1), gradient);
  }

  // A scan's gain and weight.
  std::pair<Tensor, Tensor> recurrence_terms() const {
    const int64_t dim = call_.dims[0];
    if (call_.fold == Fold::kCumsum) return {};
    if (call_.fold == Fold::kCumprod) return {x_, delayed(exact("cumprod"), dim, 1)};
    if (call_.fold == Fold::kLogcumsumexp) {
      const Tensor totals = exact("logcumsumexp");
      return {share(delayed(totals, dim, -kInfinity), totals), share(x_, totals)};
    }
    const Tensor taken = y(1) == positions();
    return {taken.logical_not().to(x_.scalar_type()), taken};
  }

  c10::SymInt count() const {
    c10::SymInt count = 1;
    for (const int64_t dim : call_.dims) count *= call_.sizes[dim];
    return count;
  }

 private:
  Tensor y(size_t result) const { return widened(broadcastable(results_[result])); }

  // The first result, worked out again if it was rounded to 16 bits.
  Tensor exact(const char* op) const {
    if (results_[0].scalar_type() == x_.scalar_type()) return y(0);
    return is_scan() ? call(op, {x_, call_.dims[0]}) : reduce(op, x_);
  }

  // The row-major position of each element within the folded dims.
  Tensor positions() const {
    c10::SymDimVector shape(call_.sizes.size(), 1);
    for (const int64_t dim : call_.dims) shape[dim] = call_.sizes[dim];
    return at::arange(count(), x_.options().dtype(at::kLong)).view_symint(shape);
  }

  // Elements that equal the extreme share its gradient evenly.
  Tensor ties(const Tensor& x, const Tensor& extreme) const {
    const Tensor tied = (x == extreme).logical_or(x.isnan());
    return tied.to(x.scalar_type()) / reduce("sum", tied);
  }

  // (|x| / y)^(order - 1), or 0 where x or y is 0.
  Tensor power_of_share() const {
    const Tensor share = quotient(x_.abs(), y(0));
    return at::where(share == 0, 0, at::where(share == 0, 1, share).pow(call_.order - 1));
  }

  // The mean has been rounded, and centring again takes that out.
  Tensor centred() const {
    const Tensor rough = x_ - reduce("mean", x_);
    return rough - reduce("mean", rough);
  }

  // The product of the elements before, times that of those after.
  Tensor product_of_others() const {
    at::DimVector last;
    for (int64_t k = -std::ssize(call_.dims); k < 0; ++k) last.push_back(k);
    const Tensor moved = x_.movedim(call_.dims, last);
    const Tensor flat = moved.flatten(last[0]);
    const auto before = [](const Tensor& x) { return call("cumprod", {delayed(x, -1, 1), -1}); };
    const Tensor others = before(flat) * before(flat.flip(-1)).flip(-1);
    return others.reshape_symint(moved.sym_sizes()).movedim(last, call_.dims);
  }

  const Linearisation& call_;
  at::TensorList results_;
  Tensor x_;
};

}  // namespace

Tensor delayed(const Tensor& x, int64_t dim, double first) {
  c10::SymDimVector shape(x.sym_sizes());
  shape[c10::maybe_wrap_dim(dim, x.dim())] = 1;
  return at::cat({at::full_symint(shape, first, x.options()), x}, dim).slice(dim, 0, -1);
}

Tensor recurrence(const Tensor& gain, const Tensor& bias, int64_t dim) {
  if (!gain.defined()) return call("cumsum", {bias, dim});
  if (!bias.is_complex()) return call("_recurrence", {gain.to(bias.scalar_type()), bias, dim});
  // There is no kernel for complex gains, so this doubles the reach of each position in turn.
  Tensor a = gain;
  Tensor h = bias;
  const int64_t length = bias.sym_size(dim).guard_int(__FILE__, __LINE__);
  for (int64_t reach = 1; reach < length; reach *= 2) {
    const Tensor later = a.slice(dim, reach);
    h = at::cat({h.slice(dim, 0, reach), later * h.slice(dim, 0, -reach) + h.slice(dim, reach)},
                dim);
    a = at::cat({a.slice(dim, 0, reach), later * a.slice(dim, 0, -reach)}, dim);
  }
  return h;
}

Tensor reverse_recurrence(const Tensor& gain, const Tensor& bias, int64_t dim) {
  const Tensor reversed = gain.defined() ? delayed(gain.flip(dim), dim, 0) : gain;
  return recurrence(reversed, bias.flip(dim), dim).flip(dim);
}

Linearisation::Linearisation(const Operator& op, const Request& request)
    : op(op),
      fold(fold_for(op, request)),
      sizes(request.input.sym_sizes()),
      scalar(sizes.empty()),
      keepdim(request.keepdim),
      correction(request.correction),
      order(request.order),
      input_dtype(request.input.scalar_type()),
      cast(request.dtype) {
  if (scalar) sizes.emplace_back(1);
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    const auto is_dim = [&](int64_t given) {
      return given == dim || given == dim - std::ssize(sizes);
    };
    if (request.dims.empty() || std::ranges::any_of(request.dims, is_dim)) dims.push_back(dim);
  }
}

bool Linearisation::is_linear() const { return fold == Fold::kTotal || fold == Fold::kCumsum; }

Tensor Linearisation::backward(const Tensor& input, at::TensorList results,
                               at::TensorList gradients) const {
  const Point point(*this, input, results);
  Tensor total;
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (!gradients[k].defined()) continue;
    Tensor gradient = point.broadcastable(is_linear() ? gradients[k] : widened(gradients[k]));
    if (point.is_scan()) {
      const auto [gain, weight] = point.recurrence_terms();
      gradient =
          weighted(reverse_recurrence(conjugate(gain), gradient, dims[0]), conjugate(weight));
    } else if ((fold == Fold::kArgmax || fold == Fold::kArgmin) && dims.size() == 1) {
      gradient = point.scattered(gradient);
    } else {
      if (op.divisor == Divisor::kCount) gradient = gradient / point.count();
      gradient = weighted(weighted(gradient, point.scale(k)), conjugate(point.weight(k)));
    }
    total = total.defined() ? total + gradient : gradient;
  }
  if (!total.defined()) return total;
  if (total.is_complex() && !at::isComplexType(input_dtype)) total = at::real(total);
  total = total.to(input_dtype).expand_symint(sizes);
  return scalar ? total.squeeze(0) : total;
}

Tensor Linearisation::tangent(const Tensor& input, at::TensorList results, size_t result,
                              const Tensor& direction) const {
  const Point point(*this, is_linear() ? Tensor() : input, results);
  const Tensor step = widened(point.as_input(cast ? direction.to(*cast) : direction));
  Tensor change;
  if (point.is_scan()) {
    const auto [gain, weight] = point.recurrence_terms();
    change = recurrence(gain, weighted(step, weight), dims[0]);
  } else {
    change = point.reduce(op.divisor == Divisor::kCount ? "mean" : "sum",
                          weighted(step, point.weight(result)));
    change = weighted(change, point.scale(result));
  }
  if (change.is_complex() && !results[result].is_complex()) change = at::real(change);
  return change.reshape_symint(results[result].sym_sizes()).to(results[result].scalar_type());
}

}  // namespace lanefold::ops
