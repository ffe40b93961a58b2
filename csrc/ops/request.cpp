#include "ops/request.h"

namespace lanefold::ops {

Signature::Signature(const c10::FunctionSchema& schema)
    : count_(schema.arguments().size()),
      dim_(schema.argumentIndexWithName("dim")),
      keepdim_(schema.argumentIndexWithName("keepdim")),
      dtype_(schema.argumentIndexWithName("dtype")),
      correction_(schema.argumentIndexWithName("correction")),
      unbiased_(schema.argumentIndexWithName("unbiased")) {
  for (size_t index = 0; index < count_; ++index) {
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    if (alias != nullptr && alias->isWrite()) outs_.push_back(static_cast<int>(index));
  }
}

Request Signature::read(const torch::jit::Stack& stack) const {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, count_);
  const auto given = [&](std::optional<int> index) {
    return index && !arguments[*index].isNone() ? &arguments[*index] : nullptr;
  };

  Request request{arguments[0].toTensor()};
  for (const int index : outs_) request.outs.push_back(&arguments[index].toTensor());
  if (const auto* dim = given(dim_)) {
    request.dims = dim->isInt() ? at::DimVector{dim->toInt()} : dim->toDimVector();
  }
  if (const auto* keepdim = given(keepdim_)) request.keepdim = keepdim->toBool();
  if (const auto* dtype = given(dtype_)) request.dtype = dtype->toScalarType();
  if (const auto* unbiased = given(unbiased_)) request.correction = unbiased->toBool() ? 1 : 0;
  if (const auto* correction = given(correction_)) {
    TORCH_CHECK_TYPE(given(unbiased_) == nullptr, "give either unbiased or correction, not both");
    request.correction = correction->toScalar().toDouble();
  }
  return request;
}

void Signature::answer(torch::jit::Stack& stack, Tensors results) const {
  torch::jit::drop(stack, count_);
  for (at::Tensor& result : results) stack.emplace_back(std::move(result));
}

}  // namespace lanefold::ops
