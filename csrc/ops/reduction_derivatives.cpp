// A reduction's Jacobian is a weight for each element, and one for the initial value. Each operator
// gives only those, and both directions follow.
#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "cpu/host.h"
#include "ops/derivatives.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using plan::Fold;

// x / y, or 0 where y is 0.
Tensor quotient(const Tensor& x, const Tensor& y) {
  return at::where(y == 0, 0, x / at::where(y == 0, 1, y));
}

// What belongs to a result is held with all the input's dims, as `keepdim` would leave it.
class Reduction {
 public:
  // `gradients` are empty in forward mode.
  Reduction(const Linearisation& call, const Point& point, at::TensorList gradients = {})
      : call_(call), point_(point), kept_(point.flags) {
    if (call.is_linear()) return;
    const Tensor& input = point.values.input;
    const auto is_plain = [](const Tensor& x) {
      return !x.defined() || (are_final(x) && !at::isTensorSubclassLike(x));
    };
    overwrites_ = !gradients.empty() && std::ranges::all_of(gradients, is_plain) &&
                  is_plain(input) && std::ranges::all_of(point.results, is_plain) &&
                  !input.is_complex();
    x_ = widened(as_input(call.cast ? input.to(*call.cast) : input));
    if (call.options.ignore_nan) kept_ = kept_.defined() ? (x_ == x_).logical_and(kept_) : x_ == x_;
    // A harmless value stands in for those that are left out.
    if (kept_.defined()) x_ = at::where(kept_, x_, 1);
    if (point.values.initial.defined()) initial_ = as_initial(point.values.initial);
  }

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    Variables total;
    for (size_t k = 0; k < gradients.size(); ++k) {
      if (!gradients[k].defined()) continue;
      const Tensor g = with_dims(call_.is_linear() ? gradients[k] : widened(gradients[k]));
      if (wanted.input) total.input = plus(total.input, input_gradient(g, k));
      if (!wanted.initial) continue;
      total.initial =
          plus(total.initial,
               weighted(g, conjugate(initial_weight(k))).reshape_symint(gradients[k].sym_sizes()));
    }
    return total;
  }

  Tensor tangent(const Variables& tangents, size_t k) const {
    Tensor change;
    if (tangents.input.defined()) {
      const Tensor step =
          widened(as_input(call_.cast ? tangents.input.to(*call_.cast) : tangents.input));
      change = weighted(reduce("sum", weighted(step, weight(k))), scale(k, step));
    }
    if (tangents.initial.defined())
      change = plus(change, weighted(as_initial(tangents.initial), initial_weight(k)));
    return change.reshape_symint(point_.results[k].sym_sizes());
  }

 private:
  bool selects() const { return kept_.defined() || point_.offsets.defined(); }
  Tensor as_input(const Tensor& x) const { return call_.scalar ? x.unsqueeze(0) : x; }
  Tensor y(size_t k) const { return widened(with_dims(point_.results[k])); }

  Tensor as_initial(const Tensor& x) const {
    const Tensor& result = point_.results[0];
    const bool rounds = call_.op.typing == Typing::kInputs;
    return with_dims(widened(x.to(rounds ? result : widened(result))).expand_as(result));
  }

  Tensor with_dims(Tensor y) const {
    if (call_.scalar || call_.keepdim || point_.offsets.defined()) return as_input(y);
    for (const int64_t dim : call_.dims) y = y.unsqueeze(dim);
    return y;
  }

  // Each new tensor of the input's size costs more in page faults than a pass over it does. Where
  // nothing is traced, there is one, and these three overwrite it.
  Tensor fresh(const Tensor& like) const {
    Tensor x = at::empty_like(as_input(point_.values.input), like.options());
    if (x.is_cpu()) cpu::prefer_huge_pages(x.mutable_data_ptr(), static_cast<int64_t>(x.nbytes()));
    return x;
  }
  bool is_own(const Tensor& x) const { return x.defined() && x.is_same(own_); }

  Tensor difference(const Tensor& x, const Tensor& y) const {
    if (!overwrites_ || x.scalar_type() != y.scalar_type()) return x - y;
    if (!is_own(x)) own_ = fresh(x);
    return at::sub_out(own_, x, y);
  }

  Tensor product(const Tensor& g, const Tensor& weight) const {
    if (!overwrites_ || !weight.defined() || g.is_complex()) return weighted(g, weight);
    const bool selects = weight.scalar_type() == at::kBool;
    if (!selects && weight.scalar_type() != g.scalar_type()) return weighted(g, weight);
    Tensor result = is_own(weight) ? std::move(own_) : fresh(g);
    return selects ? at::where_out(result, weight, g, g.new_zeros({}))
                   : at::mul_out(result, weight, g);
  }

  // From each result to its elements.
  Tensor spread(const Tensor& y) const {
    if (!point_.offsets.defined()) return y;
    const Tensor ends = point_.offsets.slice(0, 1).to(at::kLong).contiguous();
    const Tensor segment =
        at::searchsorted(ends, positions(call_, y.device()).view(-1), false, /*right=*/true);
    return y.index_select(call_.dims[0], segment);
  }

  Tensor reduce(const char* op, const Tensor& x, const Tensor& initial = {}) const {
    return call_op(op, "", {x, at::IntArrayRef(call_.dims), true},
                   {{"initial", initial}, {"where", kept_}, {"offsets", point_.offsets}})[0];
  }

  Tensor input_gradient(const Tensor& g, size_t k) const {
    Tensor result;
    const bool chooses = call_.fold == Fold::kArgmax || call_.fold == Fold::kArgmin;
    if (chooses && call_.dims.size() == 1 && !selects() && !initial_.defined()) {
      // This is what weighting by a chosen position comes to, without a pass to find it.
      result = overwrites_ ? fresh(g).zero_().scatter_(call_.dims[0], y(1), g)
                           : g.new_zeros_symint(call_.sizes).scatter(call_.dims[0], y(1), g);
    } else if (call_.fold == Fold::kMoments && k == 0 && overwrites_ && !selects()) {
      // The second centring joins the product, which saves a pass.
      const Tensor slope = g * scale(k, g);
      result = difference(x_, reduce("mean", x_));
      const Tensor shift = reduce("mean", result) * -slope.nan_to_num(0, 0, 0);
      at::addcmul_out(result, shift, result, slope);
    } else {
      result = weighted(product(spread(weighted(g, scale(k, g))), conjugate(weight(k))), kept_);
    }
    result = result.expand_symint(call_.sizes);
    return call_.scalar ? result.squeeze(0) : result;
  }

  // The part of the weight that a result's elements share, which is cheaper to apply apart.
  Tensor scale(size_t k, const Tensor& like) const {
    if (call_.fold == Fold::kNorm2) return quotient(at::ones_like(y(0)), y(0));
    if (has_ties()) return 1 / ties(k).count;
    if (call_.op.divisor == Divisor::kNone) return {};
    const Tensor count = this->count(
        like.options().dtype(at::toRealValueType(at::toOpMathType(like.scalar_type()))));
    if (call_.op.divisor == Divisor::kCount || k == 1) return 1 / count.clamp_min(1);
    const Tensor slope = 1 / (count - call_.correction).clamp_min(0);
    if (!selects()) return call_.op.variant ? quotient(slope, y(0)) : 2 * slope;
    // A segment that is too short is one NaN, which the caller can drop. It must not spoil the
    // rest.
    const Tensor defined = count > call_.correction;
    return quotient(weighted(slope, defined),
                    call_.op.variant ? weighted(y(0), defined) : at::full_like(slope, 0.5));
  }

  Tensor count(at::TensorOptions options) const {
    if (selects())
      return reduce("sum", at::ones({}, options.dtype(at::kBool)).expand_symint(call_.sizes))
          .to(options);
    c10::SymInt count = 1;
    for (const int64_t dim : call_.dims) count *= call_.sizes[dim];
    return at::scalar_tensor(count, options);
  }

  // The rest of it.
  Tensor weight(size_t k) const {
    switch (call_.fold) {
      case Fold::kTotal: return {};
      case Fold::kNansum: return x_ == x_;
      case Fold::kProd:
        return initial_.defined() ? product_of_others() * spread(initial_) : product_of_others();
      case Fold::kArgmax:
      case Fold::kArgmin: return positions(call_, x_.device()) == spread(y(1));
      case Fold::kMoments: return k == 1 ? Tensor() : centred();
      case Fold::kLogsumexp: {
        Tensor gap = difference(x_, spread(log_divisor(log_sum())));
        return is_own(gap) ? gap.exp_() : gap.exp();
      }
      case Fold::kNorm0: return at::zeros_like(x_);
      case Fold::kNorm1: return x_.sgn().conj();
      case Fold::kNorm2: return x_.conj();
      case Fold::kNormP: return x_.sgn().conj() * power_of_share();
      case Fold::kNormMax:
      case Fold::kNormMin: return weighted(x_.sgn().conj(), ties(k).elements);
      default: return has_ties() ? ties(k).elements : no_derivative(call_);
    }
  }

  Tensor initial_weight(size_t k) const {
    switch (call_.fold) {
      case Fold::kTotal:
      case Fold::kNansum: return {};
      case Fold::kProd: return reduce("prod", x_);
      case Fold::kArgmax:
      case Fold::kArgmin: return y(1) < 0;
      case Fold::kLogsumexp: return share(initial_, log_sum());
      default: return has_ties() ? ties(k).initial / ties(k).count : no_derivative(call_);
    }
  }

  // The result, worked out again if it was rounded to 16 bits.
  Tensor log_sum() const {
    return point_.results[0].scalar_type() == x_.scalar_type() ? y(0)
                                                               : reduce("logsumexp", x_, initial_);
  }

  // The elements and the initial value that equal an extreme share its gradient evenly.
  struct Ties {
    Tensor elements;
    Tensor initial;
    Tensor count;
  };

  bool has_ties() const {
    return call_.fold == Fold::kMax || call_.fold == Fold::kMin || call_.fold == Fold::kMinMax ||
           call_.fold == Fold::kNormMax || call_.fold == Fold::kNormMin;
  }

  const Ties& ties(size_t k) const {
    Ties& ties = ties_[k];
    if (ties.count.defined()) return ties;
    const bool of_sizes = call_.op.typing == Typing::kNormed;
    const Tensor x = of_sizes ? x_.abs() : x_;
    const Tensor extreme = of_sizes ? reduce(call_.order > 0 ? "amax" : "amin", x) : y(k);
    // On the CPU it costs no wait to learn that there is no NaN to look for.
    const bool sound = overwrites_ && x.is_cpu() && !extreme.isnan().any().item<bool>();
    const auto equal = [&](const Tensor& a, const Tensor& b) {
      return sound ? a == b : (a == b).logical_or(a.isnan());
    };
    ties.elements = equal(x, spread(extreme));
    if (initial_.defined()) ties.initial = equal(initial_, extreme);
    ties.count =
        plus(reduce("sum", ties.elements), ties.initial).clamp_min(1).to(extreme.scalar_type());
    return ties;
  }

  // (|x| / y)^(order - 1), or 0 where x or y is 0.
  Tensor power_of_share() const {
    const Tensor share = quotient(x_.abs(), spread(y(0)));
    return at::where(share == 0, 0, at::where(share == 0, 1, share).pow(call_.order - 1));
  }

  // The mean has been rounded, and centring again takes that out.
  Tensor centred() const {
    const auto centre = [&](const Tensor& x) {
      return weighted(difference(x, spread(reduce("mean", x))), kept_);
    };
    return centre(centre(x_));
  }

  // The product of the elements before, times that of those after.
  Tensor product_of_others() const {
    const auto others = [&](const Tensor& x, int64_t dim) {
      const auto side = [&](bool reverse) {
        return call_op("cumprod", "", {x, dim},
                       {{"offsets", point_.offsets}, {"reverse", reverse}, {"exclusive", true}})[0];
      };
      return side(false) * side(true);
    };
    if (call_.dims.size() == 1) return others(x_, call_.dims[0]);
    at::DimVector last;
    for (int64_t k = -std::ssize(call_.dims); k < 0; ++k) last.push_back(k);
    const Tensor moved = x_.movedim(call_.dims, last);
    return others(moved.flatten(last[0]), -1)
        .reshape_symint(moved.sym_sizes())
        .movedim(last, call_.dims);
  }

  const Linearisation& call_;
  const Point& point_;
  Tensor kept_;
  Tensor x_;
  Tensor initial_;
  bool overwrites_ = false;
  mutable Tensor own_;
  mutable std::array<Ties, 2> ties_;
};

}  // namespace

Variables reduction_gradients(const Linearisation& call, const Point& point,
                              at::TensorList gradients, Wanted wanted) {
  return Reduction(call, point, gradients).gradients(gradients, wanted);
}

Tensors reduction_tangents(const Linearisation& call, const Point& point,
                           const Variables& tangents) {
  const Reduction reduction(call, point);
  Tensors changes;
  for (size_t k = 0; k < point.results.size() && point.results[k].scalar_type() != at::kLong; ++k) {
    changes.push_back(reduction.tangent(tangents, k));
  }
  return changes;
}

}  // namespace lanefold::ops
