// What derivatives read of opaque states, whose results have lost digits or range in rounding. No
// other file knows where a field lies. A state's words have the dtype of its monoid's numbers.
#pragma once

#include <cmath>
#include <cstddef>

#include "ops/devices.h"
#include "ops/split.h"

namespace lanefold::ops {

// The field that lies `offset` bytes into the same monoid's state over float.
inline at::Tensor field_at(const at::Tensor& state, size_t offset) {
  return state.select(-1, static_cast<int64_t>(offset / sizeof(float)));
}

// The first four fields of a state of `Welford`.
inline std::array<at::Tensor, 4> moments_in(const at::Tensor& state) {
  using State = Welford<float, i32, false>::State;
  return {field_at(state, offsetof(State, unit)), field_at(state, offsetof(State, pivot)),
          field_at(state, offsetof(State, offset)), field_at(state, offsetof(State, squares))};
}

// The reference of a state of `LogSum`, and the total of the weights against it, which is 1 or
// more.
inline std::array<at::Tensor, 2> log_sum_in(const at::Tensor& state) {
  using Single = LogSum<float, i32, false>;
  const int lift =
      state.scalar_type() == at::kDouble ? LogSum<double, i64, false>::kLift : Single::kLift;
  const at::Tensor others = field_at(state, offsetof(Single::State, others));
  // A NaN among the elements may show only in `others`.
  return {field_at(state, offsetof(Single::State, reference)) + others * 0,
          1 + others.clamp_min(0) * std::ldexp(1.0, -lift)};
}

// `product_apart` reads each part of the fraction, and then a 64-bit exponent.
using RealProductState = ScaledProduct<float, i64, false>::State;
using ComplexProductState = ComplexProduct<double, i64, Twofold<double>>::State;
static_assert(offsetof(RealProductState, fraction) == 0 &&
              offsetof(RealProductState, exponent) == 8);
static_assert(offsetof(ComplexProductState, real.high) == 0 &&
              offsetof(ComplexProductState, imaginary.high) == 16 &&
              offsetof(ComplexProductState, exponent) == 32);

// The product over `dims`, which stay as dims of size 1, with no end to its range. A zero stops an
// infinity or a NaN. The parts of x have 32 bits or more, and `where` may be undefined.
inline Split product_apart(const at::Tensor& x, at::IntArrayRef dims, const at::Tensor& where) {
  const Keywords keywords{
      {"dim", dims}, {"keepdim", true}, {"where", where}, {"summarises", false}};
  const at::Tensor state = call_op("_fold_prod", "", {x}, keywords)[kStates];
  const bool twofold =
      runs_on_host(x.device()) && at::toRealValueType(x.scalar_type()) == at::kDouble;
  const auto part = [&](int64_t k) {
    if (!twofold) return state.select(-1, k);
    const at::Tensor high = state.select(-1, 2 * k);
    return high + state.select(-1, 2 * k + 1).nan_to_num(0, 0, 0);
  };
  const int64_t bytes = int64_t{x.is_complex() ? 2 : 1} * (twofold ? 2 : 1) * state.element_size();
  const at::Tensor exponent = state.view(at::kLong).select(-1, (bytes + 7) / 8);
  at::Tensor fraction = x.is_complex() ? at::complex(part(0), part(1)) : part(0);
  if (!is_surely_finite(fraction))
    fraction = fraction.masked_fill(call_op("any", "", {x == 0}, keywords)[0], 0);
  return split(fraction, exponent.to(state.scalar_type()));
}

}  // namespace lanefold::ops
