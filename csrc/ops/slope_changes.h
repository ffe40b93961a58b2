// The second derivatives of the reductions whose slopes can leave the range.
#pragma once

#include "ops/any_slopes.h"

namespace lanefold::ops {

// Both directions follow from the tangents of the slopes. Below, s is a slope, v is a step, and t
// is the tangent of the result y.
class SlopeChanges final : AnySlopes {
 public:
  SlopeChanges(const Linearisation& call, const Point& point) : AnySlopes(call, point, {}, 0) {}

  Variables gradient_changes(const Tensor& gradient, const Variables& along, Wanted wanted) const {
    const Split g = split(with_dims(widened(gradient)));
    const auto [of_elements, of_initial] = changes(along);
    Variables result;
    if (wanted.input) result.input = as_gradient(rounded(of_elements.conj() * spread(g)));
    if (wanted.initial) result.initial = as_result(rounded(of_initial.conj() * g));
    return result;
  }

  Tensor tangent_change(const Variables& steps, const Variables& along) const {
    return as_result(rounded(dot(changes(along), as_terms(as_step(steps.input), steps.initial))));
  }

 private:
  // Where one element has nearly all of a result, t nearly cancels its step. A second pass takes
  // out what the first has rounded.
  static constexpr int kPasses = 2;

  Terms changes(const Variables& along) const {
    const Tensor step = along.input.defined() ? as_step(along.input) : at::zeros_like(x_);
    switch (call_.fold) {
      case Fold::kProd: return of_product(as_terms(step, along.initial));
      case Fold::kLogsumexp: return of_log_sum(as_terms(step, along.initial));
      case Fold::kMoments: return {of_moments(shifted(masked_product(step, kept_))), {}};
      default: return {of_norm(as_terms(step, {}).elements), {}};
    }
  }

  // 1 / x, or 0 where x is 0.
  static Split inverse(const Split& x) {
    return {quotient(at::ones_like(x.fraction), x.fraction), -x.exponent};
  }

  // A standard deviation or a norm grows in proportion to x, so it is its own tangent along x.
  Split over_result(const Split& s, const Split& x) const { return inverse(total((s * x).real())); }

  // The product rule, for the elements before, those after, and the initial value.
  Terms of_product(const Terms& steps) const {
    const auto [before, after] = sides();
    const Split& v = steps.elements;
    const Split change =
        times_initial(beside(false, v * before, {}) * after + before * beside(true, v * after, {}));
    if (!initial_.defined()) return {change, {}};
    const Split others = before * after;
    return {steps.initial.fraction.defined() ? change + others * spread(steps.initial) : change,
            total(others * v)};
  }

  // s (v - t)
  Terms of_log_sum(Terms v) const {
    const Terms s{slope().whole(), initial_.defined() ? initial_slope() : Split()};
    for (int pass = 0; pass < kPasses; ++pass) {
      const Split t = dot(s, v);
      v = {v.elements - spread(t), v.initial - t};
    }
    return {s.elements * v.elements, s.initial * v.initial};
  }

  // A variance's slopes are linear, so their tangents are the slopes c at v. Those of its root are
  // (c / 2 - s t) / y.
  Split of_moments(const Tensor& v) const {
    Split c = slope_of_variance(centred(v)).whole();
    if (!call_.op.variant) return c;
    const Split s = slope().whole();
    const Split t = total(s * split(v));
    const auto [x, exponent] = centred(x_);
    return (Split{c.fraction, c.exponent - 1} - s * spread(t)) *
           spread(over_result(s, split(x, spread(exponent))));
  }

  // No slope changes along x, so v becomes v - x t / y. That leaves conj(v) / y for the order p =
  // 2, and otherwise s ((p - 1) Re(v / x) - i Im(v / x)).
  Split of_norm(Split v) const {
    const Split s = slope().whole();
    const Split x = split(x_);
    const Split over_y = over_result(s, x);
    for (int pass = 0; pass < kPasses; ++pass) v = v - x * spread(total((s * v).real()) * over_y);
    if (call_.fold == Fold::kNorm2) return v.conj() * spread(over_y);
    const auto [ratio, exponent] = v * inverse(x);
    const Tensor growth = at::real(ratio) * (call_.order - 1);
    return s * split(x_.is_complex() ? at::complex(growth, -at::imag(ratio)) : growth, exponent);
  }
};

}  // namespace lanefold::ops
