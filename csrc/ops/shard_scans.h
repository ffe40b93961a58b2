// The gradients of a scan on a shard, with one exchange.
//
// A shard is an ordinary scan whose initial value is its carry, and whose state is the carry of the
// next. The gradient of a carry is what the shard's own results give it, plus the gradient of the
// next carry times the slope of the state. That is a recurrence over the shards, from the last.
#pragma once

#include <numbers>

#include "ops/running_product.h"
#include "ops/running_sum.h"
#include "ops/state_fields.h"

namespace lanefold::ops {

// The exponents of long shards would not be exact in float32.
inline Tensor widest(const Tensor& x) {
  return x.to(at::promoteTypes(x.scalar_type(), x.is_mps() ? at::kFloat : at::kDouble));
}

// `first`, and then the h after each step h -> gain h + bias. The steps are stacked along dim 0.
inline Split through_shards(const Split& gains, const Split& biases, const Split& first) {
  const auto after = [](const Tensor& edge, const Tensor& stacked) {
    return widest(at::cat({edge.unsqueeze(0), stacked}));
  };
  // Against a unit that follows the gains' exponents, their fractions are the whole gains.
  const Tensor units = call_op("cumsum", "", {after(first.exponent, gains.exponent), 0}, {})[0];
  const Split terms{after(first.fraction, biases.fraction),
                    after(first.exponent, biases.exponent) - units};
  const Split h =
      unbounded_recurrence(after(first.fraction, gains.fraction), terms, {{"dim", 0}}).results;
  return {h.fraction, masked_product(h.exponent + units, h.fraction != 0)};
}

// The gradients of this shard's state and of the call's initial value.
struct EndGradients {
  // Each shard has an entry in `slopes`, for its state, and in `parts`, for its own results.
  EndGradients(const Shards& shards, const Split& slopes, const Split& parts) {
    const auto flip = [](const Tensor& x) { return x.flip(0); };
    const Split none = parts.map([](const Tensor& x) { return at::zeros_like(x[0]); });
    const Split all = through_shards(slopes.conj().map(flip), parts.map(flip), none);
    of_state = all.map([&](const Tensor& x) { return x[-2 - shards.earlier()]; });
    of_initial = all.map([](const Tensor& x) { return x[-1]; });
  }

  Split of_state;
  Split of_initial;
};

inline Linearisation returning_state(Linearisation call) {
  call.options.return_state = true;
  return call;
}

// Whether each line has a reset, which cuts its state off from its carry. `like` has an element for
// each line.
inline Tensor has_reset(const Linearisation& call, const Point& point, const Tensor& like) {
  if (!point.flags.defined()) return at::zeros_like(like, at::kBool);
  return call_op("any", "", {point.flags.expand_symint(call.sizes), at::IntArrayRef(call.dims)},
                 {})[0];
}

// The slope of each shard's log-sum in its carry, given each carry as an element and a rest. That
// of the last shard is never used.
inline Split slopes_of_log_sums(const Tensor& elements, const Tensor& rests) {
  const auto falls = [](const Tensor& x) { return widest(x) - widest(x).roll(-1, 0); };
  // However small a slope is, it stays above 0, and passes on a NaN as a gain of one process does.
  constexpr double kFarthest = 1 << 12;
  const Tensor logs = (falls(elements.nan_to_num()) + falls(rests)).clamp(-kFarthest, 0);
  const Tensor exponent = (logs * std::numbers::log2e).nan_to_num().round();
  return {(logs - exponent * std::numbers::ln2).exp(), exponent};
}

inline Variables gradients_of_shard_sum(const Linearisation& given, const Point& whole,
                                        const Tensor& g, Wanted wanted) {
  const Linearisation call = returning_state(given);
  Point point = whole;
  Tensor rest;
  if (!call.is_linear()) {
    const auto [reference, total] = log_sum_in(whole.results.back());
    point.values.initial = reference;
    rest = total.log();
  }
  const RunningSum sums(call, point, rest);
  const Tensor part = sums.gradients({g, Tensor()}, {false, false, true}).initial;

  // A complex slope of 1 would turn the other part of an infinity into NaN, so the parts go apart.
  const auto parts_of = [](const Tensor& x) {
    return x.is_complex() ? at::view_as_real(x) : x.unsqueeze(-1);
  };
  const auto whole_of = [&](const Split& x) {
    return part.is_complex() ? at::view_as_complex(rounded(x)) : rounded(x).squeeze(-1);
  };
  Tensors sent{part, has_reset(call, point, part)};
  if (rest.defined()) sent.append({point.values.initial, rest});
  std::vector<Tensor> all = call.shards.exchange(sent);
  std::ranges::transform(all, all.begin(), parts_of);
  const Split parts{all[0], at::zeros_like(all[0])};
  const Split slopes = rest.defined() ? slopes_of_log_sums(all[2], all[3])
                                      : Split{at::ones_like(parts.fraction), parts.exponent};
  slopes.fraction.masked_fill_(all[1], 0);
  const EndGradients ends(call.shards, slopes, parts);

  Variables found;
  if (wanted.input)
    found =
        sums.gradients({g, whole_of(ends.of_state).to(part.scalar_type())}, {true, false, false});
  if (wanted.initial) found.initial = whole_of(ends.of_initial);
  return found;
}

// A gain's gradient is that of its h times the h before it, and either may leave the range where
// their product does not. So the exchange finds each carry again, with its exponent apart.
class ShardProduct final : RunningProduct {
 public:
  static Variables gradients_of(const Linearisation& given, const Point& whole, const Tensor& g,
                                Wanted wanted) {
    const Linearisation call = returning_state(given);
    Point point = whole;
    point.values.initial = Tensor();
    return ShardProduct(call, point).gradients_from(whole.values.initial, g, wanted);
  }

 private:
  using RunningProduct::RunningProduct;

  // The binades that the errors of all a line's elements may add up to, with a fraction's digits.
  static constexpr int kMargin = 96;

  Variables gradients_from(const Tensor& initial, const Tensor& g, Wanted wanted) const {
    const Split product = product_of_gains(g);
    const Tensor cut = has_reset(call_, point_, product.fraction);
    const Split bias = multiplies_ ? Split{masked_product(product.fraction, cut), product.exponent}
                                   : end_from_zero(g);
    const Split part = of_carry(g);
    const std::vector<Tensor> all =
        call_.shards.exchange({product.fraction.masked_fill(cut, 0), product.exponent,
                               bias.fraction, bias.exponent, part.fraction, part.exponent});
    const Split slopes{all[0], all[1]};
    const EndGradients ends(call_.shards, slopes, {all[4], all[5]});

    Variables found;
    if (wanted.input || wanted.gain) {
      Tensor first = widest(at::zeros_like(bias.fraction));
      initial.defined() ? first.copy_(initial) : first.fill_(multiplies_ ? 1 : 0);
      const Split carry =
          through_shards(slopes, {all[2], all[3]}, split(first)).map([&](const Tensor& x) {
            return x[call_.shards.earlier()];
          });
      found = between(carry, ends.of_state, g, {wanted.input, wanted.gain, false});
    }
    if (wanted.initial) found.initial = rounded(ends.of_initial);
    return found;
  }

  // The gradients of the elements, given the shard's two ends.
  Variables between(const Split& carry, const Split& of_state, const Tensor& g,
                    Wanted wanted) const {
    const auto from = [&](const Tensor& initial, const Tensor& of_end, const Exponents& exponents) {
      Point point = point_;
      point.values.initial = initial;
      return RunningProduct(call_, point, exponents).gradients({g, of_end}, wanted);
    };
    const auto sure = [&] {
      // Within this reach, the exponents of a shard are exact in float32.
      const auto exponent = [&](const Split& x) {
        return x.exponent.clamp(-0x1p22, 0x1p22).to(at::toRealValueType(dtype_));
      };
      return from(carry.fraction.to(dtype_), of_state.fraction.to(dtype_),
                  {exponent(carry), exponent(of_state)});
    };
    if (!has_values(g)) return sure();
    const Variables quick =
        from(rounded(carry).to(initial_type()), rounded(of_state).to(initial_type()), {});
    const Tensor doubtful = may_be_lost(carry, of_state, g) | may_be_lost(of_state, carry, g);
    return doubtful.any().item<bool>() ? picked(doubtful.unsqueeze(dim_), sure(), quick) : quick;
  }

  // The CPU carries float32 in float64.
  at::ScalarType initial_type() const {
    return point_.results[0].element_size() > 2 ? at::promoteTypes(dtype_, at::kDouble) : dtype_;
  }

  // The lines where an end leaves the range of an initial value, unless it is too small to count
  // even when it meets the other end or a sum of elements.
  Tensor may_be_lost(const Split& end, const Split& other, const Tensor& g) const {
    const auto [bottom, top] = exponent_range(at::toRealValueType(initial_type()));
    Tensor outside = (end.exponent < bottom + kMargin) | (end.exponent > top - 2);
    if (!outside.any().item<bool>()) return outside;
    const auto [least, greatest] = exponent_range(at::toRealValueType(dtype_));
    const Tensor reach = end.exponent + other.exponent.clamp_min(greatest + kMargin);
    return outside & end.fraction.isfinite() & (grows(g) | (reach > least - kMargin));
  }

  Tensor all_gains(const Tensor& g) const { return gain_.to(g.device(), dtype_).expand(g.sizes()); }

  // The lines that have a gain above 1 in size, or NaN.
  Tensor grows(const Tensor& g) const {
    const Keywords keywords{
        {"ord", kInfinity}, {"dim", at::IntArrayRef(dim_)}, {"where", g.new_ones({}, at::kBool)}};
    return ~(call_op("vector_norm", "", {all_gains(g)}, keywords)[0] <= 1);
  }

  // A running product begins again at its last reset.
  Split product_of_gains(const Tensor& g) const {
    Tensor counted;
    if (multiplies_ && reset_.defined()) {
      counted = ~call_op("cummax", "values", {full(reset_, g), dim_},
                         {{"reverse", !reverse_}, {"exclusive", true}, {"indices", false}})[0];
    }
    return product_apart(all_gains(g), dim_, counted).map([&](const Tensor& x) {
      return x.squeeze(dim_);
    });
  }

  // The state of the recurrence if its carry is 0.
  Split end_from_zero(const Tensor& g) const {
    const Tensor terms = elements().to(dtype_);
    const Keywords given = keywords({}, reset_, {.reverse = reverse_, .return_state = true});
    return apart(
        terms,
        [&] {
          // An h that has underflowed is lost if a later gain would have brought it back.
          const Tensors scanned = call_op("linear_recurrence", "state", {gain_, terms}, given);
          const Tensor least = norms(scanned[0], -kInfinity, g).squeeze(dim_);
          const double normal = std::ldexp(1.0, exponent_range(least).first + kMargin);
          return scanned[1].masked_fill(grows(g) & (least < normal), 0);
        },
        [&] {
          return at_place(unbounded_recurrence(gain_, {terms, {}}, given).results,
                          reverse_ ? 0 : -1);
        });
  }

  // The gradient of the carry through this shard's own results.
  Split of_carry(const Tensor& g) const {
    return apart(
        g, [&] { return gradients({g, Tensor()}, {false, false, true}).initial; },
        [&] {
          const int64_t first = reverse_ ? -1 : 0;
          const Tensor wide = g.to(dtype_);
          Split part = at_place(unbounded_adjoint(wide, {}, {}).results, first) *
                       split(all_gains(g).select(dim_, first).conj());
          if (lags_) part = part + split(wide.select(dim_, first));
          return Split{unless_reset(part.fraction, g), part.exponent};
        });
  }

  Split at_place(const Split& x, int64_t place) const {
    return x.map([&](const Tensor& part) { return part.select(dim_, place); });
  }

  // The end of a recurrence of `terms` from 0. The `quick` way does for a line if it gives a number
  // well within the range. All shards must give one dtype.
  Split apart(const Tensor& terms, const auto& quick, const auto& careful) const {
    const Tensor any = call_op("any", "", {terms, at::IntArrayRef(dim_)}, {})[0];
    if (terms.numel() == 0) return split(widest(any.to(dtype_)));
    if (!has_values(terms)) return careful().map(widest);
    const Tensor end = masked_product(quick(), any);
    const Tensor size = end.abs();
    const double least = std::ldexp(1.0, exponent_range(size).first + kMargin);
    const Tensor doubtful = any & ~((size > least) & (size < kInfinity));
    Split found = split(widest(end));
    if (!doubtful.any().item<bool>()) return found;
    const Split sure = careful();
    return {at::where(doubtful, sure.fraction, found.fraction),
            at::where(doubtful, sure.exponent, found.exponent)};
  }
};

}  // namespace lanefold::ops
