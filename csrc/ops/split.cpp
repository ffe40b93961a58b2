#include "ops/split.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/real.h>
#include <ATen/ops/where.h>

namespace lanefold::ops {

using at::Tensor;

namespace {

// The exponents of the least and the greatest powers of two that a dtype has.
std::pair<int, int> range_of(const Tensor& x) {
  return x.scalar_type() == at::kDouble ? std::pair{-1074, 1023} : std::pair{-149, 127};
}

// The vmap of `is_grads_batched` has no rule for `detach`.
Tensor constant(const Tensor& x) {
  if (!x.key_set().has(c10::DispatchKey::Batched)) return x.detach();
  const at::NoGradGuard backward;
  const at::AutoFwGradMode forward(false);
  return x.clone();
}

}  // namespace

Tensor exponent_of(const Tensor& x) {
  // The magnitude of a finite complex number may overflow.
  const Tensor size = constant(x).abs();
  return size.log2().ceil_().nan_to_num_(0, range_of(size).second + 2, 0);
}

Split split(const Tensor& x, const Tensor& exponent) {
  const Tensor own = exponent_of(x);
  return {rounded({x, -own}), plus(own, exponent)};
}

Split operator*(const Split& a, const Split& b) {
  return {slope_times(a.fraction, b.fraction), a.exponent + b.exponent};
}

Split operator+(const Split& a, const Split& b) {
  if (!a.fraction.defined() || !b.fraction.defined()) return a.fraction.defined() ? a : b;
  const Tensor exponent =
      at::where(a.fraction == 0, b.exponent,
                at::where(b.fraction == 0, a.exponent, at::maximum(a.exponent, b.exponent)));
  return {
      rounded({a.fraction, a.exponent - exponent}) + rounded({b.fraction, b.exponent - exponent}),
      exponent};
}

std::pair<Tensor, Tensor> halves(const Split& x) {
  const auto [least, greatest] = range_of(x.exponent);
  const Tensor exponent = x.exponent.clamp(2 * least, 2 * (greatest - 2));
  const Tensor half = (exponent * 0.5).floor_();
  return {x.fraction * half.exp2(), (exponent - half).exp2()};
}

Tensor rounded(const Split& x) {
  const auto [first, second] = halves(x);
  return first * second;
}

SplitScan unbounded_recurrence(const Tensor& gain, const Split& bias, Keywords keywords) {
  if (bias.exponent.defined()) keywords["weight"] = bias.exponent.to(bias.fraction.scalar_type());
  const bool has_state = keywords.contains("return_state");
  const Tensors scanned =
      call_op("_unbounded_recurrence", has_state ? "state" : "", {gain, bias.fraction}, keywords);
  return {{scanned[0], at::real(constant(scanned[1]))}, has_state ? scanned[2] : Tensor()};
}

}  // namespace lanefold::ops
