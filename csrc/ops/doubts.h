// Finds the lines whose gradient plain arithmetic may have got wrong. Each is judged on its own, so
// that its bits do not depend on the rest of the batch.
#pragma once

#include <ATen/core/Tensor.h>

namespace lanefold::ops {

// A mask of where `is_sound(a, b)` is false, or an undefined tensor if that is nowhere. The two
// have one shape, and are float32 or float64, and each `has_values`. A small call can afford this
// loop, but not the dozen operators that it stands for.
at::Tensor doubts(const at::Tensor& a, const at::Tensor& b, const auto& is_sound) {
  const at::Tensor first = a.resolve_neg().contiguous();
  const at::Tensor second = b.to(a.scalar_type()).resolve_neg().contiguous();
  const auto judge = [&]<class T>(const T* x) {
    const T* const y = second.const_data_ptr<T>();
    const int64_t count = first.numel();
    int64_t k = 0;
    while (k < count && is_sound(x[k], y[k])) ++k;
    if (k == count) return at::Tensor();
    at::Tensor mask = first.new_zeros(first.sizes(), at::kBool);
    for (bool* const doubtful = mask.mutable_data_ptr<bool>(); k < count; ++k)
      doubtful[k] = !is_sound(x[k], y[k]);
    return mask;
  };
  return a.scalar_type() == at::kDouble ? judge(first.const_data_ptr<double>())
                                        : judge(first.const_data_ptr<float>());
}

// The same, for one tensor and as one verdict.
bool holds_throughout(const at::Tensor& x, const auto& is_sound) {
  return !doubts(x, x, [&](auto value, auto) { return is_sound(value); }).defined();
}

// Whether that loop can read x, and costs less than a call of a reduction does.
inline bool is_small(const at::Tensor& x) {
  constexpr int64_t kMostElements = 4096;
  return (x.scalar_type() == at::kFloat || x.scalar_type() == at::kDouble) &&
         x.numel() <= kMostElements;
}

}  // namespace lanefold::ops
