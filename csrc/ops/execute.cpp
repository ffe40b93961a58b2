#include "ops/execute.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include "cpu/host.h"
#include "ops/devices.h"

namespace lanefold::ops {
namespace {

at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  if (!device.is_cpu()) return at::empty(shape, at::TensorOptions(dtype).device(device));
  at::Tensor tensor = at::detail::empty_cpu(shape, dtype);
  cpu::prefer_huge_pages(tensor.mutable_data_ptr(), static_cast<i64>(tensor.nbytes()));
  return tensor;
}

// Whether writing `out` could change an input element that is still to be read. A scan reads each
// element before it writes that same place.
bool endangers_input(const Call& call, const at::Tensor& out) {
  const at::Tensor& input = call.request.input;
  if (!out.is_alias_of(input)) return false;
  return !call.is_scan() || out.const_data_ptr() != input.const_data_ptr() ||
         out.dtype() != input.dtype() || out.sizes() != input.sizes() ||
         out.strides() != input.strides();
}

// NOLINTNEXTLINE(bugprone-unchecked-optional-access): `Call` has checked every dtype
plan::Dtype dtype_of(at::ScalarType type) { return *find_dtype(type); }

plan::Dtype element_of(const Call& call) {
  // Sums and products wrap, so casting the result equals casting every element.
  const at::ScalarType input = call.request.input.scalar_type();
  const bool wraps = at::isIntegralType(input, true) && at::isIntegralType(call.element, false);
  return dtype_of(wraps ? input : call.element);
}

double parameter_of(const Call& call) {
  if (call.fold == plan::Fold::kNormP) return call.request.order;
  const auto count = static_cast<double>(call.length);
  if (call.op.divisor == Divisor::kFreedom) return std::max(count - call.request.correction, 0.0);
  return call.op.divisor == Divisor::kCount ? count : 1;
}

// Turns a complex problem into a real one: of both parts if the input has them, else of the first.
void fold_parts(plan::Problem& problem) {
  const bool both = plan::part_of(problem.dtype[kInput]) != problem.dtype[kInput];
  for (plan::Dims* dims : {&problem.kept, &problem.axis}) {
    for (plan::Dim& dim : *dims) {
      dim.stride[kInput] *= both ? 2 : 1;
      dim.stride[kFirst] *= 2;
    }
  }
  if (both) problem.add_dim({2, {1, 1}}, false);
  problem.element = plan::part_of(problem.element);
  for (plan::Dtype& dtype : problem.dtype) dtype = plan::part_of(dtype);
}

void fold(const Call& call, const Tensors& results) {
  const at::Tensor& input = call.request.input;
  const int first = call.op.returns == Returns::kSecond ? kSecond : kFirst;
  const int count = static_cast<int>(results.size());

  plan::Problem problem{call.fold, element_of(call)};
  problem.parameter = parameter_of(call);
  problem.root = call.op.root;
  problem.dtype.fill(dtype_of(input.scalar_type()));
  for (int k = 0; k < count; ++k) {
    problem.dtype[first + k] = dtype_of(results[k].scalar_type());
    problem.tensor[first + k] = &results[k];
    problem.data[first + k] = static_cast<std::byte*>(results[k].mutable_data_ptr());
  }
  if (call.op.returns == Returns::kFirst) problem.dtype[kSecond] = problem.dtype[kFirst];
  problem.tensor[kInput] = &input;
  // This comes second, as asking to write moves a tensor that was copied lazily.
  problem.data[kInput] = static_cast<std::byte*>(const_cast<void*>(input.const_data_ptr()));

  for (int64_t d = 0, result_dim = 0; d < input.dim(); ++d) {
    plan::Dim dim{input.sizes()[d], {input.strides()[d]}};
    if (!call.folded[d] || call.is_scan()) {
      for (int k = 0; k < count; ++k) dim.stride[first + k] = results[k].strides()[result_dim];
    }
    if (!call.folded[d] || call.is_scan() || call.request.keepdim) ++result_dim;
    problem.add_dim(dim, call.folded[d]);
  }
  const bool adds = call.fold == plan::Fold::kTotal || call.fold == plan::Fold::kCumsum;
  if (at::isComplexType(call.element) && (adds || !input.is_complex())) fold_parts(problem);
  problem.simplify();
  run_on(input.device(), problem);
  if (at::isComplexType(call.element) && !input.is_complex())
    at::view_as_real(results[0]).select(-1, 1).zero_();
}

}  // namespace

Tensors execute(const Call& call) {
  const Request& request = call.request;
  const bool aliased = std::ranges::any_of(
      request.outs, [&](const at::Tensor* out) { return endangers_input(call, *out); });
  const bool direct = !request.outs.empty() && !aliased;

  Tensors results;
  for (size_t k = 0; k < call.dtypes.size(); ++k) {
    if (direct) at::native::resize_output(*request.outs[k], call.shape);
    results.push_back(direct ? *request.outs[k]
                             : allocate(call.shape, call.dtypes[k], request.input.device()));
  }

  const int64_t count = request.input.numel() > 0 ? call.length : 0;
  if (call.op.divisor == Divisor::kFreedom && static_cast<double>(count) <= request.correction) {
    TORCH_WARN(call.op.name, "(): degrees of freedom is <= 0. Correction should be strictly less ",
               "than the reduction factor (input numel divided by output numel).");
  }
  if (count > 0) {
    fold(call, results);
  } else if (call.op.of_nothing) {
    const double value = *call.op.of_nothing;
    for (const at::Tensor& result : results) {
      (result.is_complex() && std::isnan(value) ? at::view_as_real(result) : result).fill_(value);
    }
  }

  for (size_t k = 0; aliased && k < results.size(); ++k) {
    at::native::resize_output(*request.outs[k], call.shape);
    results[k] = request.outs[k]->copy_(results[k]);
  }
  return results;
}

}  // namespace lanefold::ops
