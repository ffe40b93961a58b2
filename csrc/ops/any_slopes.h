// The derivatives of the reductions whose slopes can leave the range.
#pragma once

#include "ops/doubts.h"
#include "ops/reduction.h"

namespace lanefold::ops {

// x, with 1 for 0.
inline Tensor or_one(const Tensor& x) { return at::where(x == 0, 1, x); }

// x / y, or 0 where y is 0.
inline Tensor quotient(const Tensor& x, const Tensor& y) {
  return at::where(y == 0, 0, x / or_one(y));
}

// scale x first x second. The last two are in range whenever a product with the slope can be, and
// are 1 if undefined.
struct Slope {
  Split scale;
  Tensor first{};
  Tensor second{};

  Tensor times(const Tensor& change) const {
    const Split factor = split(change) * scale;
    if (!first.defined()) return rounded(factor);
    // A subnormal number may meet a factor that even two halves cannot hold.
    const int greatest = exponent_range(factor.exponent).second;
    const Tensor excess = (factor.exponent - greatest).clamp(0, greatest);
    const auto [one, other] = halves({factor.fraction, factor.exponent - excess});
    return stopped_by_zeros(first * excess.exp2() * one * masked_product(other, second),
                            {change, first});
  }

  Split whole() const {
    const Split part = first.defined() ? scale * split(first) : scale;
    return second.defined() ? part * split(second) : part;
  }
};

// Whether |x| is within this part of its type's range of exponents.
template <int kPart, class T>
bool is_moderate(T x) {
  constexpr T kLimit = [] {
    T limit = 1;
    for (int k = 1; k < std::numeric_limits<T>::max_exponent / kPart; ++k) limit *= 2;
    return limit;
  }();
  return std::abs(x) < kLimit && std::abs(x) > 1 / kLimit;
}

// Results whose slopes may be of any size: products, variances, log-sums and norms of powers.
class AnySlopes : public Reduction {
 public:
  using Reduction::Reduction;

 protected:
  Tensor input_gradient(const Tensor& g) const override {
    auto [gradient, doubtful] = reads_ && !g.is_complex() ? quick(g) : Attempt();
    if (gradient.defined() && !doubtful.defined()) return gradient;
    const Tensor sure = slope().times(spread(g).conj()).conj().resolve_conj();
    return gradient.defined() ? at::where_out(gradient, spread(doubtful), sure, gradient) : sure;
  }

  Tensor change(const Tensor& given, const Tensor& of_initial) const override {
    const Tensor step = given.defined() && call_.fold == Fold::kMoments ? shifted(given) : given;
    const Slope slope = this->slope();
    Tensor quick =
        plus(step.defined() ? reduce("sum", slope.times(step)) : Tensor(),
             of_initial.defined() ? times_initial_slope(as_initial(of_initial)) : Tensor());
    if (is_surely_finite(quick)) return quick;
    // Terms may overflow where their sum does not.
    const Terms slopes{slope.whole(), of_initial.defined() ? initial_slope() : Split()};
    return at::where(quick.isfinite(), quick, rounded(dot(slopes, as_terms(step, of_initial))));
  }

  Tensor times_initial_slope(const Tensor& change) const override {
    if (call_.fold == Fold::kLogsumexp) return shares().of_initial().times(change);
    return stopped_by_zeros(reduce("prod", x_, {{"initial", change}}),
                            {change, reduce("prod", x_)});
  }

  // Something for each element, and for each initial value if there is one.
  struct Terms {
    Split elements;
    Split initial;
  };

  Terms as_terms(const Tensor& step, const Tensor& of_initial) const {
    return {split(step.defined() ? masked_product(step, kept_) : at::zeros_like(x_)),
            split_initial(of_initial)};
  }

  // It may have a wider range than the elements.
  Split split_initial(const Tensor& x) const {
    if (!x.defined()) return {};
    const Split start = split(x.to(at::promoteTypes(x.scalar_type(), x_.scalar_type())));
    return {as_initial(start.fraction), at::real(as_initial(start.exponent))};
  }

  Split total(const Split& terms) const {
    const Tensor largest =
        reduce("amax", at::where(terms.fraction == 0, -kInfinity, terms.exponent));
    const Tensor exponent = as_reference(largest);
    return split(reduce("sum", rounded({terms.fraction, terms.exponent - spread(exponent)})),
                 exponent);
  }

  Split dot(const Terms& slopes, const Terms& steps) const {
    return total(slopes.elements * steps.elements) + slopes.initial * steps.initial;
  }

  // A gradient by plain arithmetic, and the results for which that will not do.
  struct Attempt {
    Tensor gradient;
    Tensor doubtful;
  };

  Attempt quick(const Tensor& g) const {
    switch (call_.fold) {
      case Fold::kProd: return quick_product(g);
      case Fold::kMoments: return quick_moments(g);
      case Fold::kLogsumexp: return quick_log_sum(g);
      case Fold::kNorm2: return quick_norm(g);
      default: return {};
    }
  }

  virtual Slope slope() const {
    switch (call_.fold) {
      case Fold::kProd: return {product_of_others()};
      case Fold::kMoments: {
        const Split x = centred(x_);
        return call_.op.variant ? slope_of_deviation(x.fraction, reduce("vector_norm", x.fraction))
                                : slope_of_variance(x);
      }
      case Fold::kLogsumexp: {
        const Shares shares = this->shares();
        return {spread(shares.scale), shares.elements, shares.elements};
      }
      case Fold::kNorm2: {
        const auto [x, exponent] = in_unit(x_);
        return slope_of_norm({reduce("vector_norm", x), exponent});
      }
      default: {
        const Sizes sizes = relative_sizes();
        const Powers powers =
            this->powers(masked_product(sizes.elements, kept_), spread(sizes.extreme));
        return slope_of_powers(powers.half, reduce("nansum", powers.terms));
      }
    }
  }

  Split initial_slope() const {
    if (call_.fold == Fold::kLogsumexp) return shares().of_initial().whole();
    // Each element times the others is the whole product.
    const auto [before, after] = sides();
    const auto [fraction, exponent] = total(before * split(x_) * after);
    const Tensor count = this->count(x_);
    return {at::where(count == 0, 1, fraction / or_one(count)), exponent};
  }

  // The result, worked out again if it was rounded to 16 bits.
  Tensor unrounded(const char* op, Keywords keywords = {}) const {
    return point_.results[0].element_size() > 2 ? y(0) : reduce(op, x_, std::move(keywords));
  }

  // That of a normal power of two near a size.
  static Tensor unit_exponent(const Tensor& size) {
    const double reach = size.scalar_type() == at::kDouble ? 1022 : 126;
    return exponent_of(size).clamp(-reach, reach);
  }

  // The elements over a power of two near the largest, and its exponent.
  Split in_unit(const Tensor& x) const {
    const Tensor exponent = unit_exponent(reduce("vector_norm", constant(x), {{"ord", kInfinity}}));
    return {scaled(x, spread((-exponent).exp2())), exponent};
  }

  // A product that is a normal number has no factor that is zero or infinite.
  Attempt quick_product(const Tensor& g) const {
    const Tensor y = unrounded("prod", {{"initial", initial_}});
    Tensor gradient = fresh(g);
    return {at::div_out(gradient, spread(g * y), x_), doubts(y, g, [](auto y, auto g) {
              return std::isnormal(y) && (g == 0 || std::isnormal(g * y));
            })};
  }

  // For each element, what x -> element x + bias leaves of `initial` on one side of it.
  Split beside(bool reverse, const Split& bias, const Tensor& initial) const {
    at::DimVector last;
    for (int64_t k = -std::ssize(call_.dims); k < 0; ++k) last.push_back(k);
    const bool moves = last.size() > 1;
    const Tensor moved = moves ? x_.movedim(call_.dims, last) : x_;
    // The vmap of `is_grads_batched` has no rule for `flatten`.
    c10::SymDimVector lines(moved.sym_sizes().begin(), moved.sym_sizes().end() - std::ssize(last));
    lines.push_back(call_.length());
    const auto as_lines = [&](const Tensor& x) {
      return moves && x.defined() ? x.movedim(call_.dims, last).reshape_symint(lines) : x;
    };
    Split scanned = unbounded_recurrence(as_lines(x_), bias.map(as_lines),
                                         {{"dim", moves ? -1 : call_.dims[0]},
                                          {"initial", initial},
                                          {"offsets", point_.offsets},
                                          {"reverse", reverse},
                                          {"exclusive", true}})
                        .results;
    if (!moves) return scanned;
    return scanned.map([&](const Tensor& part) {
      return part.reshape_symint(moved.sym_sizes()).movedim(last, call_.dims);
    });
  }

  // The products of the elements before each, and of those after.
  std::pair<Split, Split> sides() const {
    const Split zeros{at::zeros_like(x_), {}};
    const Tensor one = at::ones({}, x_.options());
    return {beside(false, zeros, one), beside(true, zeros, one)};
  }

  Split times_initial(const Split& x) const {
    return initial_.defined() ? x * spread(split_initial(point_.values.initial)) : x;
  }

  Split product_of_others() const {
    const auto [before, after] = sides();
    return times_initial(before * after);
  }

  Tensor freedom() const { return (count(x_) - call_.correction).clamp_min(0); }

  // The mean has been rounded, and centring again takes that out.
  Attempt quick_moments(const Tensor& g) const {
    const Tensor y =
        call_.op.variant ? unrounded("std", {{"correction", call_.correction}}) : this->y(0);
    const Tensor slope = call_.op.variant ? g / (freedom() * y) : g * (2 / freedom());
    Tensor gradient = difference(x_, spread(reduce("mean", x_)));
    at::addcmul_out(gradient, spread(reduce("mean", gradient) * -slope), gradient, spread(slope));
    return {gradient, doubts(y, g, [](auto y, auto g) {
              return is_moderate<2>(y) && (g == 0 || is_moderate<4>(g));
            })};
  }

  // The slopes of a variance add up to 0, so its steps can lose the part that they all have.
  Tensor shifted(const Tensor& step) const {
    if (step.sym_numel().maybe_as_int() == 0) return step;
    const Tensors range = reduce_all("aminmax", constant(step), {});
    return step - spread(range[0].clamp_min(0) + range[1].clamp_max(0));
  }

  // Each element less the mean. The exponents are one for each result.
  Split centred(const Tensor& elements) const {
    const auto [x, exponent] = in_unit(elements);
    const Tensor roughly = difference(x, spread(reduce("mean", x)));
    return {centred_again(roughly, reduce("mean", roughly)), exponent};
  }

  // A segment that is too short is one NaN, which the caller can drop, and has no slope.
  Tensor centred_again(const Tensor& roughly, const Tensor& mean) const {
    const Tensor rest =
        at::where(freedom() > 0, mean, selects() ? 0 : std::numeric_limits<double>::quiet_NaN());
    return masked_product(difference(roughly, spread(rest)), kept_);
  }

  Slope slope_of_variance(const Split& centred) const {
    const auto& [x, exponent] = centred;
    return {spread(split(quotient(at::full_like(exponent, 2), freedom()), exponent)), x};
  }

  Slope slope_of_deviation(const Tensor& centred, const Tensor& norm) const {
    const Tensor divisor = norm * freedom().sqrt();
    return {spread(split(quotient(at::ones_like(divisor), divisor))), centred};
  }

  // Shares are taken against the largest term. The result would not do, as its rounding is as
  // coarse as it is large. With no term above -inf, each has a share of 0.
  static Tensor as_reference(const Tensor& largest) {
    return largest.masked_fill(largest == -kInfinity, 0);
  }
  // An infinite term has a weight of NaN, which must not spread to the others.
  Tensor total_weight(const Tensor& weights, const Tensor& of_initial) const {
    return or_one(reduce("nansum", weights,
                         {{"initial", of_initial.defined() ? of_initial.nan_to_num() : Tensor()}}));
  }

  Attempt quick_log_sum(const Tensor& g) const {
    const Tensors range = reduce_all("aminmax", x_, {{"initial", initial_}});
    const Tensor reference = as_reference(range[1]);
    const Tensor weights = difference(x_, spread(reference)).exp_();
    const Tensor total =
        total_weight(weights, initial_.defined() ? (initial_ - reference).exp() : Tensor());
    // This is NaN unless the reference is finite. A weight may underflow, if g does not bring it
    // back.
    const Tensor least = (range[0] - reference).exp() + (reference - reference);
    return {product(spread(g / total), weights), doubts(least, g, [](auto least, auto g) {
              return (g == 0 || is_moderate<2>(g)) &&
                     (std::isnormal(least) || (least >= 0 && std::abs(g) <= 1));
            })};
  }

  // Each term's share is scale x root x root.
  struct Shares {
    Split scale;
    Tensor elements;
    Tensor initial;

    Slope of_initial() const { return {scale, initial, initial}; }
  };

  virtual Shares shares() const {
    const Tensor largest = reduce("amax", x_.detach(),
                                  {{"initial", initial_.defined() ? initial_.detach() : Tensor()}});
    Shares shares = roots_against(largest);
    shares.scale = split(
        1 / total_weight(shares.elements.square(), masked_product(shares.initial, shares.initial)));
    return shares;
  }

  // The shares, but for their scale.
  Shares roots_against(const Tensor& largest) const {
    const Tensor reference = as_reference(largest);
    const auto root = [](const Tensor& gap) { return (gap * 0.5).exp_(); };
    // The value that stands in for those left out may be far above the rest.
    return {{},
            root(masked_product(x_ - spread(reference), kept_)),
            initial_.defined() ? root(initial_ - reference) : Tensor()};
  }

  Attempt quick_norm(const Tensor& g) const {
    const Tensor y = unrounded("vector_norm");
    return {product(spread(quotient(g, y)), x_), doubts(y, g, [](auto y, auto g) {
              return y == 0 || (std::isnormal(y) && (g == 0 || std::isnormal(g / y)));
            })};
  }

  Slope slope_of_norm(const Split& norm) const {
    return {spread(split(quotient(at::ones_like(norm.exponent), norm.fraction), -norm.exponent)),
            x_.conj()};
  }

  // Powers of size / unit, or 0 where either is 0. For the order p, they are (p - 1) / 2 and p.
  struct Powers {
    Tensor half;
    Tensor terms;
  };

  Powers powers(const Tensor& size, const Tensor& unit) const {
    const double power = call_.order - 1;
    const Tensor counts = (size != 0).logical_and(unit != 0);
    const Tensor over = at::where(counts, size, 1);
    const Tensor under = at::where(counts, unit, 1);
    // A ratio may leave the range where its root does not, but the root has been rounded more.
    const Tensor root = over.sqrt() / under.sqrt();
    const Tensor near = root.detach().log2().abs() < (size.scalar_type() == at::kDouble ? 500 : 60);
    const Tensor base = at::where(near, over / at::where(near, under, over), root);
    const Tensor half =
        masked_product(base.pow(at::where(near, 0.5, at::ones({}, base.options())) * power),
                       counts.logical_and(root != 0));
    // With an order near 0, an element counts even if its slope is out of range. No such power is.
    return {half, std::abs(call_.order) < 0.5
                      ? masked_product(over.pow(call_.order) / under.pow(call_.order), counts)
                      : (half * root).square()};
  }

  // The slope is sgn(x) (|x| / y)^(p - 1), or 0 where x or y is 0. Sizes are taken against the one
  // that counts most, as the power would magnify the rounding of y.
  Slope slope_of_powers(const Tensor& half, const Tensor& total) const {
    const Split scale = split(or_one(total).pow((1 - call_.order) / call_.order / 2));
    return {spread(scale * scale), directions() * half, half};
  }
};

}  // namespace lanefold::ops
