#include "ops/request.h"

namespace lanefold::ops {

c10::OperatorHandle find_aten(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, dot)).c_str(), name.c_str() + std::min(dot + 1, name.size()));
}

Signature::Signature(c10::FunctionSchema given) : schema(std::move(given)) {
  if (indices && schema.arguments()[*indices].type() != c10::BoolType::get()) indices.reset();
  for (const auto& [name, option] : kOptions) {
    if (const auto index = find(name)) options.emplace_back(*index, option);
  }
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

  Request request{arguments[input].toTensor()};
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
  if (!offsets) return request;

  const auto tensor = [&](std::optional<int> index) {
    const c10::IValue* value = given(index);
    return value != nullptr && value->toTensor().defined() ? &value->toTensor() : nullptr;
  };
  request.gain = tensor(gain);
  request.third = tensor(third);
  request.flags = tensor(flags);
  request.initial = tensor(initial);
  request.offsets = tensor(offsets);
  request.is_shard = is_shard;
  request.gathered = given(gathered);
  // An overload is chosen by which arguments it is given, whatever their values.
  for (const auto& [index, option] : options) {
    request.options.*option = arguments[index].toBool();
    TORCH_CHECK_TYPE(option != &Options::return_state || request.options.return_state,
                     "torch.ops.lanefold takes return_state only as True");
  }
  TORCH_CHECK_TYPE(!indices || !arguments[*indices].toBool(),
                   "torch.ops.lanefold takes indices only as False");
  return request;
}

void Signature::answer(torch::jit::Stack& stack, Tensors results) const {
  torch::jit::drop(stack, count);
  for (at::Tensor& result : results) stack.emplace_back(std::move(result));
}

}  // namespace lanefold::ops
