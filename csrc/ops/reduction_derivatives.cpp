// A reduction's Jacobian is a slope for each element, and one for the initial value. Each operator
// gives only those, and both directions follow.
#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "cpu/host.h"
#include "ops/doubts.h"
#include "ops/split.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using plan::Fold;

// x, with 1 for 0.
Tensor or_one(const Tensor& x) { return at::where(x == 0, 1, x); }

// x / y, or 0 where y is 0.
Tensor quotient(const Tensor& x, const Tensor& y) { return at::where(y == 0, 0, x / or_one(y)); }

// The derivatives of result k, from the slopes that a subclass applies. What belongs to a result is
// held with all the input's dims, as `keepdim` would leave it.
class Reduction {
 public:
  // `gradients` are empty in forward mode.
  Reduction(const Linearisation& call, const Point& point, at::TensorList gradients, size_t k)
      : call_(call), point_(point), k_(k), kept_(point.flags) {
    if (call.is_linear()) return;
    const Tensor& input = point.values.input;
    const auto all_are = [&](auto kind) {
      return !gradients.empty() && kind(gradients) && kind(input) && kind(point.results);
    };
    overwrites_ = !input.is_complex() && all_are(are_plain);
    reads_ = all_are(are_readable);
    const bool is_cast = call.cast || call.op.typing == Typing::kFloated;
    x_ = widened(
        as_input(is_cast ? input.to(call.cast.value_or(point.results[0].scalar_type())) : input));
    if (call.options.ignore_nan) kept_ = kept_.defined() ? (x_ == x_).logical_and(kept_) : x_ == x_;
    // With a mask, even an extreme of no elements has a result.
    if (x_.sym_numel().maybe_as_int() == 0) kept_ = x_ == x_;
    // A harmless value stands in for those that are left out.
    if (kept_.defined()) x_ = at::where(kept_, x_, 1);
    if (point.values.initial.defined()) initial_ = as_initial(point.values.initial);
  }
  virtual ~Reduction() = default;

  Variables gradients(const Tensor& gradient, Wanted wanted) const {
    const bool copies = call_.is_linear() && call_.op.divisor == Divisor::kNone;
    const Tensor g = with_dims(copies ? gradient : widened(gradient));
    Variables result;
    if (wanted.input) {
      result.input = weighted(input_gradient(g), kept_).expand_symint(call_.sizes);
      if (call_.scalar) result.input = result.input.squeeze(0);
    }
    if (wanted.initial)
      result.initial = times_initial_slope(g.conj()).conj().reshape_symint(gradient.sym_sizes());
    return result;
  }

  Tensor tangent(const Variables& tangents) const {
    Tensor change;
    if (const Tensor& step = tangents.input; step.defined()) {
      const at::ScalarType dtype = at::promoteTypes(call_.dtype, call_.cast.value_or(call_.dtype));
      change = input_tangent(as_input(step.to(at::toOpMathType(dtype))));
    }
    if (tangents.initial.defined())
      change = plus(change, times_initial_slope(as_initial(tangents.initial)));
    return change.reshape_symint(point_.results[k_].sym_sizes());
  }

 protected:
  virtual Tensor input_gradient(const Tensor& g) const = 0;
  virtual Tensor input_tangent(const Tensor& step) const = 0;
  virtual Tensor times_initial_slope(const Tensor& change) const = 0;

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

  // From each result to its elements.
  Tensor spread(const Tensor& y) const {
    if (!point_.offsets.defined()) return y;
    const Tensor ends = point_.offsets.slice(0, 1).to(at::kLong).contiguous();
    const Tensor segment =
        at::searchsorted(ends, positions(call_, y.device()).view(-1), false, /*right=*/true);
    return y.index_select(call_.dims[0], segment);
  }
  Split spread(const Split& y) const {
    return y.map([&](const Tensor& part) { return spread(part); });
  }

  Tensors reduce_all(const char* op, const Tensor& x, Keywords keywords) const {
    keywords.insert({{"dim", at::IntArrayRef(call_.dims)},
                     {"keepdim", true},
                     {"where", kept_},
                     {"offsets", point_.offsets}});
    return call_op(op, "", {x}, keywords);
  }
  Tensor reduce(const char* op, const Tensor& x, Keywords keywords = {}) const {
    return reduce_all(op, x, std::move(keywords))[0];
  }

  Tensor count(const Tensor& like) const {
    const at::TensorOptions options =
        like.options().dtype(at::toRealValueType(at::toOpMathType(like.scalar_type())));
    if (selects())
      return reduce("sum", at::ones({}, options.dtype(at::kBool)).expand_symint(call_.sizes))
          .to(options);
    c10::SymInt count = 1;
    for (const int64_t dim : call_.dims) count *= call_.sizes[dim];
    return at::scalar_tensor(count, options);
  }

  // Each new tensor of the input's size costs more in page faults than a pass over it does. Where
  // nothing is traced, there is one, and these three overwrite it.
  Tensor fresh(const Tensor& like) const {
    Tensor x = at::empty_like(as_input(point_.values.input), like.options());
    if (x.is_cpu()) cpu::prefer_huge_pages(x.mutable_data_ptr(), static_cast<int64_t>(x.nbytes()));
    return x;
  }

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

  const Linearisation& call_;
  const Point& point_;
  size_t k_;
  Tensor kept_;
  Tensor x_;
  Tensor initial_;
  bool overwrites_ = false;
  bool reads_ = false;  // whether values can be looked at

 private:
  bool is_own(const Tensor& x) const { return x.defined() && x.is_same(own_); }

  mutable Tensor own_;
};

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

 protected:
  Tensor input_gradient(const Tensor& g) const override {
    const bool chooses = call_.fold == Fold::kArgmax || call_.fold == Fold::kArgmin;
    if (chooses && call_.dims.size() == 1 && !selects() && !initial_.defined()) {
      // This is what weighting by a chosen position comes to, without a pass to find it.
      return overwrites_ ? fresh(g).zero_().scatter_(call_.dims[0], y(1), g)
                         : g.new_zeros_symint(call_.sizes).scatter(call_.dims[0], y(1), g);
    }
    Tensor share = weighted(g, scale(g));
    // A broadcast gradient is best rounded before it is expanded.
    if (call_.is_linear() && share.is_floating_point()) share = share.to(call_.dtype);
    const Tensor weight = conjugate(this->weight());
    return stopped(product(spread(share), weight), weight);
  }

  Tensor input_tangent(const Tensor& step) const override {
    const Tensor weight = this->weight();
    const Tensor terms = stopped(weighted(step, weight), weight);
    Tensor total = reduce("sum", terms);
    const Tensor scale = this->scale(step);
    if (!scale.defined()) return total;
    // Scaling each term could underflow, so that is only for a sum that has overflowed.
    return at::where(total.isfinite(), total * scale, reduce("sum", terms * spread(scale)));
  }

  Tensor times_initial_slope(const Tensor& change) const override {
    switch (call_.fold) {
      case Fold::kTotal:
      case Fold::kNansum: return change;
      case Fold::kArgmax:
      case Fold::kArgmin: return weighted(change, y(1) < 0);
      default: return weighted(change / ties_.count, ties_.initial);
    }
  }

 private:
  static Tensor stopped(const Tensor& x, const Tensor& weight) {
    return weight.defined() && weight.scalar_type() != at::kBool ? stopped_by_zeros(x, weight) : x;
  }

  // The part of the slope that a result's elements share, which is cheaper to apply apart.
  Tensor scale(const Tensor& like) const {
    if (ties_.count.defined()) return 1 / ties_.count;
    return call_.op.divisor == Divisor::kNone ? Tensor() : 1 / count(like).clamp_min(1);
  }

  // The rest of it.
  Tensor weight() const {
    switch (call_.fold) {
      case Fold::kTotal:
      case Fold::kMoments: return {};
      case Fold::kNansum: return x_ == x_;
      case Fold::kArgmax:
      case Fold::kArgmin: return positions(call_, x_.device()) == spread(y(1));
      case Fold::kNorm0: return at::zeros_like(x_);
      case Fold::kNorm1: return x_.sgn().conj();
      case Fold::kNormMax:
      case Fold::kNormMin: return weighted(x_.sgn().conj(), ties_.elements);
      default: return ties_.count.defined() ? ties_.elements : no_derivative(call_);
    }
  }

  void find_ties(bool of_sizes) {
    const Tensor x = of_sizes ? x_.abs() : x_;
    const Tensor extreme = of_sizes ? reduce(call_.order > 0 ? "amax" : "amin", x) : y(k_);
    const bool sound = reads_ && !extreme.isnan().any().item<bool>();
    const auto equal = [&](const Tensor& a, const Tensor& b) {
      return sound ? a == b : (a == b).logical_or(a.isnan());
    };
    ties_.elements = equal(x, spread(extreme));
    if (initial_.defined()) ties_.initial = equal(initial_, extreme);
    ties_.count =
        plus(reduce("sum", ties_.elements), ties_.initial).clamp_min(1).to(extreme.scalar_type());
  }

  // The elements and the initial value that equal an extreme share its gradient evenly.
  struct {
    Tensor elements;
    Tensor initial;
    Tensor count;
  } ties_;
};

// scale x first x second. The last two are in range whenever a product with the slope can be, and
// are 1 if undefined.
struct Slope {
  Split scale;
  Tensor first{};
  Tensor second{};

  Tensor times(const Tensor& change) const {
    const auto [one, other] = halves(split(change) * scale);
    if (!first.defined()) return one * other;
    return stopped_by_zeros(first * one * weighted(other, second), {change, first});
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
class AnySlopes final : public Reduction {
 public:
  using Reduction::Reduction;

 protected:
  Tensor input_gradient(const Tensor& g) const override {
    auto [gradient, doubtful] = reads_ && !g.is_complex() ? quick(g) : Attempt();
    if (gradient.defined() && !doubtful.defined()) return gradient;
    const Tensor sure = slope().times(spread(g).conj()).conj().resolve_conj();
    return gradient.defined() ? at::where_out(gradient, spread(doubtful), sure, gradient) : sure;
  }

  Tensor input_tangent(const Tensor& step) const override {
    return reduce("sum", slope().times(step));
  }

  Tensor times_initial_slope(const Tensor& change) const override {
    if (call_.fold == Fold::kLogsumexp) {
      const Shares shares = this->shares();
      return Slope{shares.scale, shares.initial, shares.initial}.times(change);
    }
    return stopped_by_zeros(reduce("prod", x_, {{"initial", change}}),
                            {change, reduce("prod", x_)});
  }

 private:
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

  Slope slope() const {
    switch (call_.fold) {
      case Fold::kProd: return {product_of_others()};
      case Fold::kMoments: return slope_of_moments();
      case Fold::kLogsumexp: {
        const Shares shares = this->shares();
        return {spread(shares.scale), shares.elements, shares.elements};
      }
      case Fold::kNorm2: {
        const auto [x, exponent] = in_unit();
        return {
            spread(split(quotient(at::ones_like(exponent), reduce("vector_norm", x)), -exponent)),
            x_.conj()};
      }
      default: return slope_of_powers();
    }
  }

  // The result, worked out again if it was rounded to 16 bits.
  Tensor unrounded(const char* op, Keywords keywords = {}) const {
    return point_.results[0].element_size() > 2 ? y(0) : reduce(op, x_, std::move(keywords));
  }

  // The elements over a power of two near the largest, and its exponent.
  Split in_unit() const {
    const Tensor largest = reduce("vector_norm", x_.detach(), {{"ord", kInfinity}});
    const double reach = largest.scalar_type() == at::kDouble ? 1022 : 126;
    const Tensor exponent = exponent_of(largest).clamp(-reach, reach);
    const Tensor scale = spread((-exponent).exp2());
    if (!x_.is_complex()) return {x_ * scale, exponent};
    // A complex product would turn the other part of an infinity into NaN.
    return {at::complex(at::real(x_) * scale, at::imag(x_) * scale), exponent};
  }

  // A product that is a normal number has no factor that is zero or infinite.
  Attempt quick_product(const Tensor& g) const {
    const Tensor y = unrounded("prod", {{"initial", initial_}});
    Tensor gradient = fresh(g);
    return {at::div_out(gradient, spread(g * y), x_), doubts(y, g, [](auto y, auto g) {
              return std::isnormal(y) && (g == 0 || std::isnormal(g * y));
            })};
  }

  // The product of the elements before, times that of those after.
  Split product_of_others() const {
    at::DimVector last;
    for (int64_t k = -std::ssize(call_.dims); k < 0; ++k) last.push_back(k);
    const bool moves = last.size() > 1;
    const Tensor moved = moves ? x_.movedim(call_.dims, last) : x_;
    const Tensor x = moves ? moved.flatten(last[0]) : moved;
    const Tensor zeros = at::zeros_like(x);
    const auto side = [&](bool reverse) {
      return unbounded_recurrence(x, {zeros, {}},
                                  {{"dim", moves ? -1 : call_.dims[0]},
                                   {"initial", at::ones({}, x.options())},
                                   {"offsets", point_.offsets},
                                   {"reverse", reverse},
                                   {"exclusive", true}})
          .results;
    };
    Split others = (side(false) * side(true)).map([&](const Tensor& part) {
      return moves ? part.reshape_symint(moved.sym_sizes()).movedim(last, call_.dims) : part;
    });
    if (!initial_.defined()) return others;
    // It may have a wider range than the elements.
    const Tensor& initial = point_.values.initial;
    const Split start = split(initial.to(at::promoteTypes(initial.scalar_type(), x.scalar_type())));
    return others * spread(Split{as_initial(start.fraction), at::real(as_initial(start.exponent))});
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

  Slope slope_of_moments() const {
    const auto [x, exponent] = in_unit();
    const Tensor freedom = this->freedom();
    const Tensor defined = freedom > 0;
    const Tensor roughly = difference(x, spread(reduce("mean", x)));
    // A segment that is too short is one NaN, which the caller can drop, and has no slope.
    const Tensor rest = at::where(defined, reduce("mean", roughly),
                                  selects() ? 0 : std::numeric_limits<double>::quiet_NaN());
    const Tensor centred = weighted(difference(roughly, spread(rest)), kept_);
    if (!call_.op.variant)
      return {spread(split(quotient(at::full_like(rest, 2), freedom), exponent)), centred};
    const Tensor divisor = reduce("vector_norm", centred) * freedom.sqrt();
    return {spread(split(quotient(at::ones_like(rest), divisor))), centred};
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
  };

  Shares shares() const {
    const Tensor largest = reduce("amax", x_.detach(),
                                  {{"initial", initial_.defined() ? initial_.detach() : Tensor()}});
    const Tensor reference = as_reference(largest);
    const auto root = [](const Tensor& gap) { return (gap * 0.5).exp_(); };
    // The value that stands in for those left out may be far above the rest.
    const Tensor elements = root(weighted(x_ - spread(reference), kept_));
    const Tensor initial = initial_.defined() ? root(initial_ - reference) : Tensor();
    return {split(1 / total_weight(elements.square(), weighted(initial, initial))), elements,
            initial};
  }

  Attempt quick_norm(const Tensor& g) const {
    const Tensor y = unrounded("vector_norm");
    return {product(spread(quotient(g, y)), x_), doubts(y, g, [](auto y, auto g) {
              return y == 0 || (std::isnormal(y) && (g == 0 || std::isnormal(g / y)));
            })};
  }

  // The slope is sgn(x) (|x| / y)^(p - 1), or 0 where x or y is 0. Sizes are taken against the one
  // that counts most, as the power would magnify the rounding of y.
  Slope slope_of_powers() const {
    const double power = call_.order - 1;
    const Tensor size = x_.abs();
    const Tensor unit = spread(reduce(call_.order > 0 ? "amax" : "amin", size.detach()));
    const Tensor counts = (weighted(size, kept_) != 0).logical_and(unit != 0);
    const Tensor over = at::where(counts, size, 1);
    const Tensor under = at::where(counts, unit, 1);
    // A ratio may leave the range where its root does not, but the root has been rounded more.
    const Tensor root = over.sqrt() / under.sqrt();
    const Tensor near = root.detach().log2().abs() < (size.scalar_type() == at::kDouble ? 500 : 60);
    const Tensor base = at::where(near, over / at::where(near, under, over), root);
    const Tensor half =
        weighted(base.pow(at::where(near, 0.5, at::ones({}, base.options())) * power),
                 counts.logical_and(root != 0));
    const Tensor total = or_one(reduce("nansum", (half * root).square()));
    const Split scale = split(total.pow(-power / call_.order / 2));
    return {spread(scale * scale), x_.sgn().conj() * half, half};
  }
};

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
