// Tensors as fraction x 2^exponent. A derivative is a product of several factors, any of which may
// leave the range where the product does not. Scaling by a constant power of two is exact, so all
// of this can be differentiated through the fraction alone.
#pragma once

#include "ops/derivatives.h"

namespace lanefold::ops {

struct Split {
  at::Tensor fraction;
  at::Tensor exponent;  // whole numbers, in a real floating dtype, with no derivative

  Split conj() const { return {fraction.conj(), exponent}; }
  // Applies a function that only moves elements.
  Split map(const auto& move) const { return {move(fraction), move(exponent)}; }
};

// That of a power of two near |x|, or 0 if x is 0.
at::Tensor exponent_of(const at::Tensor& x);
// x 2^exponent, with a fraction near 1. An undefined exponent is 0.
Split split(const at::Tensor& x, const at::Tensor& exponent = {});

// A zero stops an infinity or a NaN in the other factor.
Split operator*(const Split& a, const Split& b);
// An undefined term is 0.
Split operator+(const Split& a, const Split& b);

// Two factors of x, each near its square root. They are in range even if x is not.
std::pair<at::Tensor, at::Tensor> halves(const Split& x);
at::Tensor rounded(const Split& x);

// `linear_recurrence` with no end to its range. The bias may have an undefined exponent. The state,
// if the keywords ask for it, is rounded.
struct SplitScan {
  Split results;
  at::Tensor state;
};
SplitScan unbounded_recurrence(const at::Tensor& gain, const Split& bias, Keywords keywords);

}  // namespace lanefold::ops
