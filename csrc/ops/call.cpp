#include "ops/call.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/WrapDimMinimal.h>

#include "plan/problem.h"

namespace lanefold::ops {

std::optional<plan::Dtype> find_dtype(at::ScalarType type) {
  switch (type) {
#define LF_CASE(name, ...) \
  case at::ScalarType::name: return plan::Dtype::k##name;
    LF_DTYPES(LF_CASE)
#undef LF_CASE
    default: return std::nullopt;
  }
}

std::optional<at::ScalarType> unsupported_dtype(const Request& request) {
  if (!find_dtype(request.input.scalar_type())) return request.input.scalar_type();
  if (request.dtype && !find_dtype(*request.dtype)) return request.dtype;
  for (const at::Tensor* out : request.outs) {
    if (!find_dtype(out->scalar_type())) return out->scalar_type();
  }
  return std::nullopt;
}

Call::Call(const Operator& op, const Request& request)
    : op(op), request(request), element(request.input.scalar_type()) {
  if (const auto dtype = unsupported_dtype(request)) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, op.name, "(): lanefold has no kernel for dtype ", *dtype);
  }
  resolve_dtypes();
  resolve_dims();
  if (!is_scan() && !op.of_nothing) check_not_empty();
  check_outs();
}

void Call::resolve_dims() {
  const at::IntArrayRef sizes = request.input.sizes();
  const auto rank = static_cast<int64_t>(sizes.size());
  TORCH_CHECK(sizes.size() <= folded.size(), op.name, "(): only tensors with up to ", folded.size(),
              " dims are supported");
  if (request.dims.empty()) folded.set();
  for (const int64_t given : request.dims) {
    const int64_t dim = c10::maybe_wrap_dim(given, rank);
    TORCH_CHECK(!folded[dim], "dim ", dim, " appears multiple times in the list of dims");
    folded.set(dim);
  }
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (folded[dim]) length *= sizes[dim];
    if (!folded[dim] || is_scan()) {
      shape.push_back(sizes[dim]);
    } else if (request.keepdim) {
      shape.push_back(1);
    }
  }
}

void Call::resolve_dtypes() {
  const at::ScalarType input = request.input.scalar_type();
  if (op.typing == Typing::kAveraged) {
    const at::ScalarType asked = request.dtype.value_or(input);
    TORCH_CHECK_NOT_IMPLEMENTED(at::isFloatingType(asked), op.name,
                                "(): needs a floating point dtype, but got ", asked);
  }
  if (op.typing != Typing::kInputs) {
    const at::ScalarType promoted = at::isFloatingType(input) ? input : at::kLong;
    element =
        request.dtype.value_or(request.outs.empty() ? promoted : request.outs[0]->scalar_type());
  }
  TORCH_CHECK(op.typing != Typing::kAveraged || at::isFloatingType(element), op.name,
              "(): result type ", input, " can't be cast to the desired output type ", element);

  // Stock has no such kernels, but needs none for a scan that has no step to take.
  const bool steps = is_scan() && request.input.dim() > 0 && request.input.numel() > 0;
  const bool refuses_bool = op.typing == Typing::kPromoted ? steps : op.returns == Returns::kSecond;
  TORCH_CHECK_NOT_IMPLEMENTED(element != at::kBool || !refuses_bool, op.name,
                              "(): does not support bool");

  const bool indexed = (plan::describe(op.fold, plan::Dtype::kFloat).laws & kIndexed) != 0;
  if (op.returns != Returns::kSecond) dtypes.push_back(element);
  if (op.returns != Returns::kFirst) dtypes.push_back(indexed ? at::kLong : element);
}

void Call::check_not_empty() const {
  if (length > 0) return;
  const char* const complaint =
      "(): Expected reduction dim to be specified for input.numel() == 0.";
  TORCH_CHECK(!request.dims.empty() || op.returns == Returns::kSecond, op.name, complaint);
  TORCH_CHECK_INDEX(!request.dims.empty(), op.name, complaint);
  for (const int64_t dim : request.dims) {
    TORCH_CHECK_INDEX(request.input.size(dim) > 0, op.name, "(): Expected reduction dim ", dim,
                      " to have non-zero size.");
  }
}

void Call::check_outs() const {
  for (size_t k = 0; k < request.outs.size(); ++k) {
    const at::Tensor& out = *request.outs[k];
    TORCH_CHECK(out.scalar_type() == dtypes[k], op.name, "(): Expected out tensor to have dtype ",
                dtypes[k], ", but got ", out.scalar_type(), " instead");
    TORCH_CHECK(out.device() == request.input.device(), op.name,
                "(): Expected out tensor to have device ", request.input.device(), ", but got ",
                out.device(), " instead");
    if (out.sizes() != at::IntArrayRef(shape)) continue;  // it will get fresh strides
    at::assert_no_internal_overlap(out);
    if (is_scan() && op.typing == Typing::kPromoted)
      at::assert_no_partial_overlap(out, request.input);
  }
}

}  // namespace lanefold::ops
