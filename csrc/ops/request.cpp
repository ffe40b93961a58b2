#include "ops/request.h"

namespace lanefold::ops {

c10::OperatorHandle find_aten(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, dot)).c_str(), name.c_str() + std::min(dot + 1, name.size()));
}

Signature::Signature(const c10::FunctionSchema& schema)
    : count(schema.arguments().size()),
      dim(schema.argumentIndexWithName("dim")),
      keepdim(schema.argumentIndexWithName("keepdim")),
      dtype(schema.argumentIndexWithName("dtype")),
      correction(schema.argumentIndexWithName("correction")),
      unbiased(schema.argumentIndexWithName("unbiased")),
      order(schema.argumentIndexWithName("ord")) {
  for (size_t index = 0; index < count; ++index) {
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    if (alias != nullptr && alias->isWrite()) outs.push_back(static_cast<int>(index));
  }
}

Request Signature::read(const torch::jit::Stack& stack) const {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, count);
  const auto given = [&](std::optional<int> index) {
    return index && !arguments[*index].isNone() ? &arguments[*index] : nullptr;
  };

  Request request{arguments[0].toTensor()};
  for (const int index : outs) request.outs.push_back(&arguments[index].toTensor());
  if (const auto* value = given(dim)) {
    request.dims = value->isInt() ? at::DimVector{value->toInt()} : value->toDimVector();
    request.empty_list = request.dims.empty();
  }
  if (const auto* value = given(keepdim)) request.keepdim = value->toBool();
  if (const auto* value = given(dtype)) request.dtype = value->toScalarType();
  if (const auto* value = given(unbiased)) request.correction = value->toBool() ? 1 : 0;
  if (const auto* value = given(correction)) {
    TORCH_CHECK_TYPE(given(unbiased) == nullptr, "give either unbiased or correction, not both");
    request.correction = value->toScalar().toDouble();
  }
  if (const auto* value = given(order)) {
    request.order = value->toScalar().isComplex() ? NAN : value->toScalar().toDouble();
  }
  return request;
}

void Signature::answer(torch::jit::Stack& stack, Tensors results) const {
  torch::jit::drop(stack, count);
  for (at::Tensor& result : results) stack.emplace_back(std::move(result));
}

}  // namespace lanefold::ops
