// Tensors as fraction x 2^exponent. A derivative is a product of several factors, any of which may
// leave the range where the product does not. Scaling by a constant power of two is exact, so all
// of this can be differentiated through the fraction alone. The gradient of a fraction is scaled by
// 2^exponent, though, and may itself leave the range; see derivative_operator.h.
#pragma once

#include "ops/derivatives.h"

namespace lanefold::ops {

struct Split {
  Tensor fraction;
  Tensor exponent;  // whole numbers, in a real floating dtype, with no derivative

  Split real() const { return {at::real(fraction), exponent}; }
  Split conj() const { return {conjugate(fraction), exponent}; }
  // Applies a function that only moves elements.
  Split map(const auto& move) const { return {move(fraction), move(exponent)}; }
};

// The exponents of the least and the greatest powers of two that a dtype has.
inline std::pair<int, int> exponent_range(at::ScalarType dtype) {
  return dtype == at::kDouble ? std::pair{-1074, 1023} : std::pair{-149, 127};
}
inline std::pair<int, int> exponent_range(const Tensor& x) {
  return exponent_range(x.scalar_type());
}

// That of a power of two near |x|, or 0 if x is 0.
inline Tensor exponent_of(const Tensor& x) {
  // The magnitude of a finite complex number may overflow.
  const Tensor size = constant(x).abs();
  return size.log2().ceil_().nan_to_num_(0, exponent_range(size).second + 2, 0);
}

// Two factors of x, each near its square root. They are in range even if x is not.
inline std::pair<Tensor, Tensor> halves(const Split& x) {
  const auto [least, greatest] = exponent_range(x.exponent);
  const Tensor exponent = x.exponent.clamp(2 * least, 2 * (greatest - 2));
  const Tensor half = (exponent * 0.5).floor_();
  return {x.fraction * half.exp2(), (exponent - half).exp2()};
}

inline Tensor rounded(const Split& x) {
  const auto [first, second] = halves(x);
  return first * second;
}

// x 2^exponent, with a fraction near 1. An undefined exponent is 0.
inline Split split(const Tensor& x, const Tensor& exponent = {}) {
  const Tensor shift = exponent_of(x);
  return {rounded({x, -shift}), plus(shift, exponent)};
}

// In these two, an operand whose fraction is undefined is 0. A zero stops an infinity or a NaN in
// the other factor.
inline Split operator*(const Split& a, const Split& b) {
  if (!a.fraction.defined() || !b.fraction.defined()) return {};
  return {slope_times(a.fraction, b.fraction), a.exponent + b.exponent};
}

inline Split operator+(const Split& a, const Split& b) {
  if (!a.fraction.defined() || !b.fraction.defined()) return a.fraction.defined() ? a : b;
  const Tensor exponent =
      at::where(a.fraction == 0, b.exponent,
                at::where(b.fraction == 0, a.exponent, at::maximum(a.exponent, b.exponent)));
  return {
      rounded({a.fraction, a.exponent - exponent}) + rounded({b.fraction, b.exponent - exponent}),
      exponent};
}

inline Split operator-(const Split& a, const Split& b) {
  return a + Split{-b.fraction, b.exponent};
}

// `linear_recurrence` with no end to its range. The bias may have an undefined exponent. The state,
// if the keywords ask for it, is rounded.
struct SplitScan {
  Split results;
  Tensor state;
};

inline SplitScan unbounded_recurrence(const Tensor& gain, const Split& bias, Keywords keywords) {
  if (bias.exponent.defined()) keywords["weight"] = bias.exponent.to(bias.fraction.scalar_type());
  const bool has_state = keywords.contains("return_state");
  const Tensors scanned =
      call_op("_unbounded_recurrence", has_state ? "state" : "", {gain, bias.fraction}, keywords);
  return {{scanned[0], at::real(constant(scanned[1]))}, has_state ? scanned[2] : Tensor()};
}

}  // namespace lanefold::ops
