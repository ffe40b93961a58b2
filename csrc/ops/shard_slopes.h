// The derivatives of a sharded reduction whose slopes can leave the range. They need no exchange.
#pragma once

#include "ops/any_slopes.h"
#include "ops/state_fields.h"

namespace lanefold::ops {

// The formulas are those of `AnySlopes`. What those find by folding a whole line comes here from
// the merged state, for a variance and a log-sum, or else from the summaries of the shards.
class ShardSlopes final : public AnySlopes {
 public:
  ShardSlopes(const Linearisation& call, const Point& point, at::TensorList gradients)
      : AnySlopes(call, point, gradients, 0),
        reads_moments_(reads_ && call.fold == Fold::kMoments &&
                       point.results[0].element_size() > 2) {
    // These two quick ways need only the result, if that has not been rounded to 16 bits.
    reads_ &= (call.fold == Fold::kProd || call.fold == Fold::kNorm2) &&
              point.results[0].element_size() > 2;
  }

  Tensors summary() const override {
    switch (call_.fold) {
      case Fold::kProd: {
        const Split product = product_apart(x_, call_.dims, {});
        return {product.fraction, product.exponent, y(0).isnan()};
      }
      case Fold::kNorm2:
        return {reduce("vector_norm", x_, {{"ord", kInfinity}}),
                reduce("vector_norm", in_unit(x_).fraction)};
      case Fold::kNormP: {
        const Sizes sizes = relative_sizes();
        return summary_by(sizes, reduce("nansum", powers(sizes.elements, sizes.extreme).terms));
      }
      default: return Reduction::summary();
    }
  }

 protected:
  // This is `quick_moments`, with the mean and its rounding error from the merged state.
  Tensor input_gradient(const Tensor& g) const override {
    const auto is_safe = [](auto y, auto g) {
      return is_moderate<2>(y) && (g == 0 || is_moderate<4>(g));
    };
    if (!reads_moments_ || doubts(y(0), g, is_safe).defined()) return AnySlopes::input_gradient(g);
    const auto [unit, pivot, offset, squares] = moments_in(point_.results.back());
    const Tensor mean = ((pivot + offset) * unit).to(x_);
    const Tensor error = (pivot * unit - mean + offset * unit).to(x_);
    const Tensor slope = call_.op.variant ? g / (freedom() * y(0)) : g * (2 / freedom());
    Tensor gradient = difference(x_, with_dims(mean));
    return at::addcmul_out(gradient, with_dims(error) * -slope, gradient, slope);
  }

  Slope slope() const override {
    switch (call_.fold) {
      case Fold::kProd: return {product_of_others() * product_of_shards(call_.shards.place)};
      case Fold::kMoments: {
        const auto [unit, pivot, offset, squares] = moments_in(point_.results.back());
        const Tensor x = centred_again(x_ / with_dims(unit) - with_dims(pivot), with_dims(offset));
        return call_.op.variant ? slope_of_deviation(x, with_dims(squares.sqrt()))
                                : slope_of_variance({x, with_dims(unit.log2().round())});
      }
      case Fold::kNorm2: {
        const Tensor exponent = unit_exponent(over_shards("amax", summaries_[0]));
        const Tensor norms = rounded({summaries_[1], unit_exponent(summaries_[0]) - exponent});
        return slope_of_norm({over_shards("vector_norm", norms), exponent});
      }
      case Fold::kNormP: {
        const Sizes sizes = relative_sizes();
        const Tensor totals = summaries_[1] * powers(sizes.of_shards, sizes.extreme).terms;
        return slope_of_powers(powers(masked_product(sizes.elements, kept_), sizes.extreme).half,
                               over_shards("nansum", totals));
      }
      default: return AnySlopes::slope();
    }
  }

  Tensor times_initial_slope(const Tensor& change) const override {
    if (call_.fold != Fold::kProd) return AnySlopes::times_initial_slope(change);
    // This slope is the product of all elements, in which a zero stops no infinity or NaN.
    const Tensor is_nan =
        over_shards("any", summaries_[2]) | over_shards("prod", summaries_[0]).isnan();
    return rounded(split(change) * product_of_shards(-1)).masked_fill(is_nan & (change != 0), NAN);
  }

  Shares shares() const override {
    const auto [reference, total] = log_sum_in(point_.results.back());
    Shares shares = roots_against(with_dims(reference));
    shares.scale = split(with_dims(1 / total));
    return shares;
  }

 private:
  // The product of all shards but one, or of all for -1. A zero stops an infinity or a NaN.
  Split product_of_shards(int64_t left_out) const {
    const Tensor fractions = summaries_[0].clone();
    const Tensor exponents = summaries_[1].clone();
    if (left_out >= 0) {
      fractions[left_out].fill_(1);
      exponents[left_out].zero_();
    }
    const Split running = unbounded_recurrence(fractions, {at::zeros_like(fractions), {}},
                                               {{"dim", 0}, {"initial", fractions.new_ones({})}})
                              .results;
    const Tensor exponent = running.exponent[-1] + over_shards("sum", exponents);
    return {running.fraction[-1].to(x_), exponent.to(at::real(x_))};
  }

  bool reads_moments_;
};

}  // namespace lanefold::ops
