// The derivatives of the reductions whose slopes cannot leave the range.
#pragma once

#include "ops/reduction.h"

namespace lanefold::ops {

// Results whose slopes are 1 at most: sums, means, extremes, and the norms that are one of those.
class SmallSlopes final : public Reduction {
 public:
  SmallSlopes(const Linearisation& call, const Point& point, at::TensorList gradients, size_t k)
      : Reduction(call, point, gradients, k) {
    const bool of_sizes = call.fold == Fold::kNormMax || call.fold == Fold::kNormMin;
    if (of_sizes || call.fold == Fold::kMax || call.fold == Fold::kMin ||
        call.fold == Fold::kMinMax)
      find_ties(of_sizes);
  }

  Tensors summary() const override {
    return ties_.count.defined() ? ties_.summary : Reduction::summary();
  }

 protected:
  Tensor input_gradient(const Tensor& g) const override {
    const bool chooses = call_.fold == Fold::kArgmax || call_.fold == Fold::kArgmin;
    if (chooses && call_.dims.size() == 1 && !selects() && !initial_.defined()) {
      // This is what a mask of the chosen position comes to, without a pass to find it.
      return overwrites_ ? fresh(g).zero_().scatter_(call_.dims[0], y(1), g)
                         : g.new_zeros_symint(call_.sizes).scatter(call_.dims[0], y(1), g);
    }
    Tensor share = masked_product(g, scale(g));
    // A broadcast gradient is best rounded before it is expanded.
    if (call_.is_linear() && share.is_floating_point()) share = share.to(call_.dtype);
    const Tensor factor = conjugate(this->factor());
    return stopped(product(spread(share), factor), factor);
  }

  Tensor change(const Tensor& step, const Tensor& of_initial) const override {
    const Tensor factor = this->factor();
    const auto add_up = [&](at::TensorList steps) {
      Tensor total;
      if (steps[0].defined()) {
        Tensor terms = stopped(masked_product(steps[0], factor), factor);
        if (call_.op.typing == Typing::kNormed) terms = at::real(terms);
        total = masked_product(reduce("sum", terms), scale(terms));
      }
      return Tensors{steps[1].defined() ? plus(total, times_initial_slope(as_initial(steps[1])))
                                        : total};
    };
    // The tangent of a plain sum is as sound as the sum.
    if (call_.op.typing == Typing::kPromoted) return add_up({step, of_initial})[0];
    return despite_overflow(call_.length(), {step, of_initial}, add_up)[0];
  }

  Tensor times_initial_slope(const Tensor& change) const override {
    switch (call_.fold) {
      case Fold::kTotal:
      case Fold::kNansum: return change;
      case Fold::kArgmax:
      case Fold::kArgmin: return masked_product(change, y(1) < 0);
      default: return masked_product(change / ties_.count, ties_.initial);
    }
  }

 private:
  static Tensor stopped(const Tensor& x, const Tensor& factor) {
    return factor.defined() && factor.scalar_type() != at::kBool ? stopped_by_zeros(x, factor) : x;
  }

  // The part of the slope that a result's elements share, which is cheaper to apply apart.
  Tensor scale(const Tensor& like) const {
    if (ties_.count.defined()) return 1 / ties_.count;
    return call_.op.normaliser == Normaliser::kNone ? Tensor() : 1 / count(like).clamp_min(1);
  }

  // The part of the slope that is particular to each element.
  Tensor factor() const {
    switch (call_.fold) {
      case Fold::kTotal:
      case Fold::kMoments: return {};
      case Fold::kNansum: return x_ == x_;
      case Fold::kArgmax:
      case Fold::kArgmin: return positions(call_, x_.device()) == spread(y(1));
      case Fold::kNorm0: return at::zeros_like(x_);
      case Fold::kNorm1: return directions();
      case Fold::kNormMax:
      case Fold::kNormMin: return masked_product(directions(), ties_.elements);
      default: return ties_.count.defined() ? ties_.elements : no_derivative(call_);
    }
  }

  void find_ties(bool of_sizes) {
    const Sizes values =
        of_sizes ? relative_sizes() : Sizes{x_, y(k_), is_merged() ? summaries_[0] : Tensor(), {}};
    const Tensor& extreme = values.extreme;
    const bool sound = reads_ && !extreme.isnan().any().item<bool>();
    const auto equal = [&](const Tensor& a, const Tensor& b) {
      return sound ? a == b : (a == b).logical_or(a.isnan());
    };
    ties_.elements = equal(values.elements, spread(extreme));
    if (initial_.defined()) ties_.initial = equal(initial_, extreme);
    const Tensor count =
        is_merged()
            ? over_shards("sum", masked_product(summaries_[1], equal(values.of_shards, extreme)))
            : reduce("sum", ties_.elements);
    ties_.count = plus(count, ties_.initial).clamp_min(1).to(extreme.scalar_type());
    ties_.summary = summary_by(values, count);
  }

  // The elements and the initial value that equal an extreme share its gradient evenly.
  struct {
    Tensor elements;
    Tensor initial;
    Tensor count;
    Tensors summary;
  } ties_;
};

}  // namespace lanefold::ops
