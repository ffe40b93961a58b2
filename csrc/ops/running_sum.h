// The derivatives of cumsum and logcumsumexp.
#pragma once

#include "ops/doubts.h"
#include "ops/travel.h"

namespace lanefold::ops {

// Sums and log-sums, whose gains are 1 at most.
//
// A log-sum is r + log(total), where the total is a recurrence of the weights exp(x - r), and r is
// any constant. The running maximum, rounded down, makes x - r exact and nearly every gain 1. The
// results would not do, as their rounding is as coarse as they are large. A weight or a gain may
// underflow where its product with a large gradient does not, so each is applied as two roots.
class RunningSum : LinearTravel {
 public:
  // The initial value of a shard's log-sum is one of the earlier elements. `rest` is what the
  // others add to it, which could be lost in rounding that sum.
  RunningSum(const Linearisation& call, const Point& point, const Tensor& rest = {})
      : LinearTravel(call, point) {
    if (call.is_linear()) return;
    if (call.fold != Fold::kLogcumsumexp) no_derivative(call);
    const Tensor x = elements();
    Tensor first;
    if (point.values.initial.defined()) {
      const Tensor& given = point.values.initial;
      const Tensor initial =
          for_each_line(given.scalar_type() == at::kBool ? given.to(x.scalar_type()) : given, x);
      first = reference(initial.to(x.scalar_type()));
      // It may have more digits than x. Past this, those lost in `first` are beyond all weights.
      constexpr double kFarthest = 40;
      Tensor gap = initial - first;
      const Tensor counts = gap != -kInfinity;
      gap = gap.clamp(-kFarthest, kFarthest);
      if (rest.defined()) gap = gap.masked_fill(initial == kInfinity, kInfiniteGap) + rest;
      initial_weight_ = {masked_product((gap * 0.5).exp(), counts), counts};
    }
    const Tensor references = reference(x);
    const auto largest = [&](bool exclusive) {
      Keywords given = keywords(first, reset_, {.reverse = reverse_, .exclusive = exclusive});
      given["indices"] = false;
      return call_op("cummax", "values", {references}, given)[0];
    };
    const Tensor after = largest(false);
    log_gain_ = largest(true).sub_(after);
    gain_ = log_gain_.exp();
    weight_ = {(x - after).clamp_max(kInfiniteGap).mul_(0.5).exp_(), x != -kInfinity};
    const Tensor& initial_root = initial_weight_.root;
    totals_ = carry(gain_, weight_.root.square(),
                    keywords(masked_product(initial_root, initial_root), reset_, call.options));
    totals_[0] = unflat(totals_[0]);
    for (Tensor& total : totals_) total = total.masked_fill(total == 0, 1);
  }

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    const Tensors found = guarded(gradients, [&](at::TensorList gradients) -> Tensors {
      auto [g, of_state] = sort(over_totals(Tensors(gradients.begin(), gradients.end())));
      // The gradient of a wider input may not fit the dtype that it was cast to.
      if (call_.cast) g = g.to(at::promoteTypes(g.scalar_type(), call_.dtype));
      const Variables result =
          gain_.defined() ? of_totals(g, of_state, wanted) : composed(g, of_state, wanted);
      return {weigh(result.input, weight_), weigh(result.initial, initial_weight_)};
    });
    return {unflat(found[0]), {}, found[1]};
  }

  Tensors tangents(const Variables& tangents) const {
    return guarded({step(tangents), tangents.initial},
                   [&](at::TensorList steps) { return along(steps[0], steps[1]); });
  }

 private:
  // An infinite element counts as this far above its reference, which is more than any other is.
  static constexpr double kInfiniteGap = 2;

  // A log-sum's changes are added up before a weight or a total scales them down.
  Tensors guarded(at::TensorList changes, const auto& linear) const {
    return gain_.defined() ? despite_overflow(call_.length(), changes, linear) : linear(changes);
  }

  // Autograd would sum the gradient of a broadcast in an order that follows the thread count. The
  // state of a sum of zeros is the same broadcast, unless it would round a wider value.
  Tensor for_each_line(const Tensor& initial, const Tensor& x) const {
    if (!at::GradMode::is_enabled() || !initial.requires_grad() ||
        initial.element_size() > x.element_size())
      return initial;
    const Tensor zeros = at::zeros({}, x.options()).expand_symint(x.sym_sizes());
    return carry({}, zeros, keywords(initial, {}, {.return_state = true}))[1].to(
        initial.scalar_type());
  }

  // Infinity and NaN get a finite reference, so that they spoil no gain.
  static Tensor reference(const Tensor& x) {
    const double largest = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::max()
                                                          : std::numeric_limits<float>::max();
    return x.detach().nan_to_num(-largest).floor_();
  }

  // A weight that has only underflowed is no slope of zero, so it is a term of -inf that stops a
  // NaN.
  struct Weight {
    Tensor root;
    Tensor counts;
  };
  static Tensor weigh(const Tensor& x, const Weight& weight) {
    if (!x.defined() || !weight.root.defined()) return x;
    return stopped_by_zeros(x * weight.root * weight.root, {x, weight.counts});
  }

  // A recurrence, or with no gain a sum.
  static Tensors carry(const Tensor& gain, const Tensor& x, const Keywords& keywords) {
    const char* const overload = keywords.contains("return_state") ? "state" : "";
    return gain.defined() ? call_op("linear_recurrence", overload, {gain, x}, keywords)
                          : call_op("cumsum", overload, {x}, keywords);
  }

  // The same over twice the positions, each with the root of a gain. If x `comes_first`, the gain
  // at its own position multiplies it.
  Tensors carry_by_roots(const Tensor& x, bool comes_first, Keywords keywords) const {
    if (!gain_.defined()) return carry({}, x, keywords);
    const bool reverse = keywords["reverse"].toBool();
    const auto doubled = [&](const Tensor& early, const Tensor& late) {
      c10::SymDimVector shape(early.sym_sizes());
      shape[dim_] *= 2;
      return at::stack({reverse ? late : early, reverse ? early : late}, dim_ + 1)
          .reshape_symint(shape);
    };
    if (reset_.defined()) {
      const Tensor reset = full(keywords["reset"].toTensor(), x);
      keywords["reset"] = doubled(reset, at::zeros_like(reset));
    }
    if (point_.offsets.defined()) keywords["offsets"] = point_.offsets.to(at::kLong) * 2;
    const Tensor root = (log_gain_ * 0.5).exp_();
    const Tensor none = at::zeros_like(x);
    Tensors scanned = carry(doubled(root, root),
                            comes_first ? doubled(x * root, none) : doubled(none, x), keywords);
    const bool shows_first =
        keywords["include_initial"].toBool() || keywords["exclusive"].toBool() != reverse;
    scanned[0] = scanned[0].slice(dim_, shows_first ? 0 : 1, std::nullopt, 2);
    return scanned;
  }

  Variables composed(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    const bool adds_direct = gain_.defined() && !lags_;
    const Tensors scanned =
        carry_by_roots(g, adds_direct, backwards(g, of_state, lags_ || adds_direct, wanted));
    return {adds_direct ? scanned[0] + g : scanned[0],
            {},
            wanted.initial ? unless_reset(scanned[1], g) : Tensor()};
  }

  // One adjoint does for a line whose gains are all normal numbers, or too small for any gradient
  // to restore.
  Variables of_totals(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    if (lags_ || !fuses({g, gain_}, of_state) || !are_readable({g, gain_}) || g.numel() == 0)
      return composed(g, of_state, wanted);
    const Variables quick = adjoint(gain_, g, of_state, {}, wanted);
    const double least = gain_.scalar_type() == at::kDouble ? -708 : -87;
    const Tensor from_middle = norms(log_gain_ - 2 * least, -kInfinity, g);
    const Tensor doubtful =
        doubts(from_middle, from_middle, [&](auto gap, auto) { return !(gap < -least); });
    return doubtful.defined() ? picked(doubtful, composed(g, of_state, wanted), quick) : quick;
  }

  Tensors along(const Tensor& step, const Tensor& of_initial) const {
    Tensors changes =
        carry_by_roots(weigh(step, weight_), false,
                       keywords(weigh(of_initial, initial_weight_), reset_, call_.options));
    changes[0] = unflat(changes[0]);
    return over_totals(changes);
  }

  // The slope of the log, applied to each result's gradient or tangent.
  Tensors over_totals(Tensors changes) const {
    for (size_t k = 0; k < totals_.size(); ++k) {
      if (changes[k].defined()) changes[k] = stopped_by_zeros(changes[k] / totals_[k], changes[k]);
    }
    return changes;
  }

  // A sum has none of these.
  Tensor log_gain_;
  Tensor gain_;
  Weight weight_;
  Weight initial_weight_;
  Tensors totals_;
};

}  // namespace lanefold::ops
