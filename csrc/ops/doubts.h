// Finds the lines whose gradient plain arithmetic may have got wrong. Each is judged on its own, so
// that its bits do not depend on the rest of the batch.
#pragma once

#include <ATen/core/Tensor.h>

namespace lanefold::ops {

// A mask of where `is_sound(a, b)` is false, or an undefined tensor if that is nowhere. The two
// have one shape, and are float32 or float64 and `are_readable`. A small call can afford this loop,
// but not the dozen operators that it stands for.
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

}  // namespace lanefold::ops
