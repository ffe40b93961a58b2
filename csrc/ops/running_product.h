// The derivatives of cumprod and linear_recurrence.
#pragma once

#include "ops/doubts.h"
#include "ops/split.h"
#include "ops/travel.h"

namespace lanefold::ops {

// Recurrences and products: h[t] = gain[t] h[t - 1] + bias[t]. The gradient of a gain is the
// adjoint times the h before it, and either may leave the range where that product does not.
class RunningProduct : protected LinearTravel {
 public:
  // A shard's initial value, and the gradient of its state, may be fractions with these exponents.
  struct Exponents {
    Tensor initial;
    Tensor of_state;
  };

  RunningProduct(const Linearisation& call, const Point& point, Exponents ends = {})
      : LinearTravel(call, point),
        ends_(std::move(ends)),
        multiplies_(call.fold == Fold::kCumprod),
        dtype_(at::toOpMathType(point.results[0].scalar_type())),
        gain_(multiplies_ ? elements() : flat_gain(point.values.gain)),
        initial_(point.values.initial) {
    if (initial_.defined() && initial_.scalar_type() == at::kBool) initial_ = initial_.to(dtype_);
    if (multiplies_ && !initial_.defined()) initial_ = at::ones({}, gain_.options());
    if (call.fold == Fold::kUnboundedRecurrence) {
      shown_exponents_ = at::real(point.results[1].detach());
      if (point.exponents.defined()) bias_exponents_ = at::real(point.exponents);
    }
  }

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    auto [g, of_state] = sort(gradients);
    // A bfloat16 has the range of a float, so the quick path can take it as it is.
    if (g.scalar_type() != at::kBFloat16 || multiplies_ || lags_) g = g.to(dtype_);
    wanted = by_role(wanted);
    return by_argument(!shown_exponents_.defined() && !ends_.initial.defined() &&
                               fuses({g, gain_}, of_state)
                           ? fused(g, of_state, wanted)
                           : composed(g.to(dtype_), of_state, wanted));
  }

  Tensors tangents(const Variables& steps) const {
    return shown(push(steps, multiplies_ || steps.gain.defined() ? before() : Split()),
                 steps.initial);
  }

  // By the product rule, the change of the adjoint is the adjoint of a bias of conj(step) adjoint.
  Variables gradient_changes(at::TensorList gradients, const Variables& along,
                             Wanted wanted) const {
    const auto [given, of_state] = sort(gradients);
    const Tensor g = given.to(dtype_);
    wanted = by_role(wanted);
    const Split of_h = unbounded_adjoint(g, of_state, {}).results;
    const Split bias = gain_step(along).conj() * of_h;
    SplitScan change;
    if (bias.fraction.defined())
      change = unbounded_recurrence(gain_.to(dtype_).conj(), bias, backwards(g, {}, true, wanted));
    Variables result;
    if (wanted.input && bias.fraction.defined()) result.input = rounded(change.results);
    if (change.state.defined()) result.initial = unless_reset(change.state, g);
    if (wanted.gain) {
      const Split h = before();
      result.gain = rounded(change.results * h.conj() + of_h * change_before(along, h).conj());
    }
    return by_argument(result);
  }

  Tensors tangent_changes(const Variables& steps, const Variables& along) const {
    const Split h = before();
    const Split bias =
        gain_step(steps) * change_before(along, h) + gain_step(along) * change_before(steps, h);
    return bias.fraction.defined() ? shown(bias, {}) : Tensors();
  }

 protected:
  // A number does not widen a call, but a batch of numbers would.
  Tensor flat_gain(const Tensor& x) const {
    if (x.dim() == 0) return x;
    return flat(at::promoteTypes(x.scalar_type(), dtype_) == dtype_ ? x : x.to(dtype_));
  }

  // To and from the arguments of a recurrence, where a product's input is the gain.
  Wanted by_role(Wanted wanted) const {
    return multiplies_ ? Wanted{false, wanted.input, wanted.initial} : wanted;
  }
  Variables by_argument(const Variables& found) const {
    if (multiplies_) return {unflat(found.gain), {}, found.initial};
    return {unflat(found.input), unflat(found.gain), found.initial};
  }

  Split gain_step(const Variables& steps) const {
    if (multiplies_) return split(step(steps));
    return steps.gain.defined() ? split(flat_gain(steps.gain).to(dtype_)) : Split();
  }

  // What the steps add to the tangent of each h, given the h before it.
  Split push(const Variables& steps, const Split& h) const {
    return (multiplies_ ? Split() : split(step(steps), bias_exponents_)) + gain_step(steps) * h;
  }

  // The tangent of `before`.
  Split change_before(const Variables& steps, const Split& h) const {
    const Options options{.reverse = reverse_, .exclusive = true};
    return unbounded_recurrence(gain_, push(steps, h), keywords(steps.initial, reset_, options))
        .results;
  }

  // The call's results for another bias and initial value.
  Tensors shown(const Split& bias, const Tensor& initial) const {
    const Options options{.reverse = reverse_, .exclusive = lags_, .return_state = has_state_};
    const auto [change, state] =
        unbounded_recurrence(gain_, bias, keywords(initial, reset_, options));
    if (!shown_exponents_.defined()) return with_state(rounded(change), state);
    return {rounded({change.fraction, change.exponent - shown_exponents_}),
            at::zeros_like(point_.results[1]), state};
  }

  // An unbounded recurrence whose initial value has an exponent, if that is defined.
  SplitScan from_fraction(const Tensor& exponent, const Tensor& gain, const Split& bias,
                          const Keywords& keywords) const {
    if (!exponent.defined()) return unbounded_recurrence(gain, bias, keywords);
    const Tensor unit = exponent.unsqueeze(dim_);
    const Split h =
        unbounded_recurrence(gain, {bias.fraction, plus(bias.exponent, -unit)}, keywords).results;
    return {{h.fraction, masked_product(h.exponent + unit, h.fraction != 0)}, {}};
  }

  // The h that each gain multiplies. A product starts afresh from 1.
  Split before() const {
    const Keywords given = keywords(initial_, reset_, {.reverse = reverse_, .exclusive = true});
    if (!multiplies_)
      return from_fraction(ends_.initial, gain_, {elements().to(dtype_), bias_exponents_}, given)
          .results;
    const Tensor bias = reset_.defined() ? masked_product(gain_, reset_) : at::zeros_like(gain_);
    Split h = from_fraction(ends_.initial, gain_, {bias, {}}, given).results;
    if (reset_.defined()) h.fraction = at::where(reset_, 1, h.fraction);
    return h;
  }

  // The gradient of each h, and of what comes before the first.
  SplitScan unbounded_adjoint(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    const Split direct = split(g, shown_exponents_.defined() ? -shown_exponents_ : Tensor());
    const Tensor gain = gain_.to(dtype_).conj();
    const auto [later, state] =
        from_fraction(ends_.of_state, gain, lags_ ? direct : direct * split(gain),
                      backwards(g, of_state, true, wanted));
    return {lags_ ? later : later + direct, state};
  }

  Variables composed(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    const auto [of_h, state] = unbounded_adjoint(g, of_state, wanted);
    return {
        wanted.input ? rounded({of_h.fraction, plus(of_h.exponent, bias_exponents_)}) : Tensor(),
        wanted.gain ? rounded(of_h * before().conj()) : Tensor(),
        wanted.initial ? unless_reset(state, g) : Tensor()};
  }

  Variables fused(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    if (!lags_) return inclusive(g, of_state, {}, wanted);
    // Each result is the inclusive one of the position before, or the initial value.
    const Tensor heads = this->heads(g);
    const Tensor shows =
        heads.defined() ? heads.logical_not() : at::ones({}, g.options().dtype(at::kBool));
    const Tensor shown = following(full(shows, g));
    if (of_state.defined())
      (reverse_ ? shown.slice(dim_, 0, 1) : shown.slice(dim_, -1)).fill_(true);
    Variables result = inclusive(following(heads.defined() ? masked_product(g, shows) : g),
                                 of_state, shown, wanted);
    if (wanted.initial) result.initial = result.initial + unless_reset(first_slice(g).sum(dim_), g);
    return result;
  }

  // `shown` is false where an h reaches no result, nor a state that has a gradient.
  Variables inclusive(const Tensor& g, const Tensor& of_state, const Tensor& shown,
                      Wanted wanted) const {
    if (!are_readable({g, gain_, point_.results[0]}) || g.numel() == 0)
      return careful(g.to(dtype_), of_state, wanted);
    const Tensor h = wanted.gain ? results_like(g) : Tensor();
    const Variables quick = this->quick(g, of_state, h, wanted);
    const Tensor doubtful = doubtful_lines(h, quick.input, shown);
    return doubtful.defined() ? picked(doubtful, careful(g.to(dtype_), of_state, wanted), quick)
                              : quick;
  }

  Tensor results_like(const Tensor& g) const {
    if (!lags_ && point_.results[0].scalar_type() == g.scalar_type())
      return flat(point_.results[0]);
    return (multiplies_ ? again({gain_}, false) : again({gain_, elements()}, false))[0];
  }

  // Plain arithmetic is right for a line whose h and adjoint are normal numbers throughout. So it
  // is if no gain restores what has underflowed, and no factor is large enough to show its loss.
  Tensor doubtful_lines(const Tensor& h, const Tensor& adjoint, const Tensor& shown) const {
    if (are_few_and_normal(h, adjoint)) return {};
    Tensor largest = norms(adjoint, kInfinity, adjoint);
    if (h.defined()) largest = at::maximum(largest, norms(h, kInfinity, h));
    if (h.defined() && point_.values.initial.defined())
      largest = at::maximum(largest.movedim(dim_, 0), initial_.abs()).movedim(0, dim_);
    const double limit = h.defined() ? 256 : std::numeric_limits<float>::max();
    const Tensor grows =
        doubts(largest,
               norms(at::isIntegralType(gain_.scalar_type(), true) ? gain_.to(dtype_) : gain_,
                     kInfinity, adjoint),
               [&](auto largest, auto gain) { return largest <= limit && gain <= 1; });
    if (!grows.defined()) return {};

    Tensor least = norms(adjoint, -kInfinity, adjoint, shown);
    if (h.defined()) least = at::minimum(least, norms(h, -kInfinity, h));
    return doubts(least.masked_fill(grows.logical_not(), 1), largest,
                  []<class T>(T least, T largest) {
                    return least >= std::numeric_limits<T>::min() && std::isfinite(largest);
                  });
  }

  // A small call's way to the usual verdict, with no reduction.
  bool are_few_and_normal(const Tensor& h, const Tensor& adjoint) const {
    const auto passes = [](const Tensor& x) {
      return !x.defined() ||
             (is_small(x) && holds_throughout(x, [](auto value) { return std::isnormal(value); }));
    };
    const Tensor& initial = point_.values.initial;
    return passes(adjoint) && passes(h) &&
           (!initial.defined() || is_surely_finite(initial.to(adjoint.scalar_type())));
  }

  Variables quick(const Tensor& g, const Tensor& of_state, const Tensor& h, Wanted wanted) const {
    Variables result = adjoint(gain_, g, of_state, h, wanted);
    if (!wanted.gain) return result;
    // The first gain multiplied the initial value, which may be a state with a wider range.
    if (multiplies_ && !point_.values.initial.defined()) {
      first_slice(result.gain).copy_(first_slice(result.input));
    } else if (initial_.defined()) {
      const Tensor of_first = first_slice(result.input).to(at::promoteTypes(dtype_, at::kDouble));
      const Tensor first = (of_first.movedim(dim_, 0) * initial_.conj()).movedim(0, dim_);
      const Tensor unreset =
          reset_.defined() ? first_slice(full(reset_, g)).logical_not() : Tensor();
      first_slice(result.gain).copy_(masked_product(first, unreset));
    }
    if (const Tensor heads = multiplies_ ? this->heads(g) : Tensor(); heads.defined())
      at::where_out(result.gain, heads, result.input, result.gain);
    return result;
  }

  Variables careful(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    const Split h = wanted.gain ? before() : Split();
    const Tensor heads = this->heads(g);
    Keywords given{
        {"dim", dim_}, {"initial", of_state}, {"reverse", !reverse_}, {"exclusive", true}};
    if (wanted.gain) given["weight"] = h.exponent.to(dtype_);
    if (wanted.initial) given["return_state"] = true;
    const Tensors scanned =
        call_op("_unbounded_adjoint", wanted.initial ? "state" : "",
                {heads.defined() ? at::where(heads, 0, gain_) : gain_, g}, given);
    return {wanted.input ? scanned[0] : Tensor(),
            wanted.gain ? slope_times(scanned[1], h.fraction.conj()) : Tensor(),
            wanted.initial ? scanned[2] : Tensor()};
  }

  Exponents ends_;
  bool multiplies_;  // whether the elements are the gains, and there is no bias
  at::ScalarType dtype_;
  Tensor gain_;
  Tensor initial_;
  // An unbounded recurrence takes and gives fractions, which have these exponents.
  Tensor bias_exponents_;
  Tensor shown_exponents_;
};

}  // namespace lanefold::ops
