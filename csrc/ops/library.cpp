// torch.ops.lanefold: each operator, and its further overloads.
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "cpu/kernels.h"
#include "ops/autograd.h"
#include "ops/derivative_operator.h"
#include "ops/devices.h"
#include "ops/execute.h"
#include "ops/shards.h"
#include "ops/transforms.h"

namespace lanefold::ops {
namespace {

void computing_kernel(const Invocation& invoked) {
  const Request request = invoked.signature.read(invoked.stack);
  invoked.signature.answer(invoked.stack, execute(Call(invoked.op, request)));
}

enum class Delivery : u8 { kPlain, kOut, kState };
constexpr std::array kDeliveryNames{"plain", "out", "state"};

// The options that are tensors may be given by position too, as vmap takes no others.
c10::FunctionSchema schema_of(const Operator& op, Delivery delivery) {
  std::string arguments = op.arguments;
  const size_t star = std::min(arguments.find(", *"), arguments.size());
  std::string keywords = arguments.substr(std::min(star + 3, arguments.size()));
  arguments.resize(star);
  if (op.is_scan() || op.takes_initial) arguments += ", Tensor? initial=None";
  arguments += op.is_scan() ? ", Tensor? reset=None" : ", Tensor? where=None";
  arguments += ", Tensor? offsets=None";
  keywords += op.is_scan()
                  ? ", bool reverse=False, bool exclusive=False, bool include_initial=False"
                  : ", bool ignore_nan=False";

  std::string overload = op.overload;
  const bool pair = op.returns == Returns::kBoth;
  std::string returns = pair ? "Tensor, Tensor" : "Tensor";
  if (delivery != Delivery::kPlain)
    overload.append(overload.empty() ? "" : "_")
        .append(kDeliveryNames[static_cast<size_t>(delivery)]);
  if (delivery == Delivery::kState) {
    keywords += ", bool return_state";
    returns += ", Tensor";
  } else if (delivery == Delivery::kOut) {
    keywords +=
        pair ? c10::str(", Tensor(a!) ", op.result_names[0], ", Tensor(b!) ", op.result_names[1])
             : ", Tensor(a!) out";
    returns = pair ? "Tensor(a!), Tensor(b!)" : "Tensor(a!)";
  }
  const std::string name = op.name + (overload.empty() ? "" : "." + overload);
  return torch::schema(
      (name + "(" + arguments + ", *" + keywords + ") -> (" + returns + ")").c_str());
}

// Twins of an overload that take a number for `initial`, for `a`, or for both.
void define_numbers(torch::Library& library, const Operator& op,
                    const c10::FunctionSchema& schema) {
  using Names = std::vector<std::string>;
  for (const Names& numbers : {Names{"initial"}, Names{"a"}, Names{"a", "initial"}}) {
    std::vector<c10::Argument> arguments = schema.arguments();
    std::string overload = schema.overload_name();
    std::vector<int> indices;
    for (const std::string& name : numbers) {
      const std::optional<int> index = schema.argumentIndexWithName(name);
      if (!index) break;
      const auto fallback = name == "a" ? std::nullopt : std::optional<c10::IValue>(0);
      arguments[*index] = c10::Argument(name, c10::NumberType::get(), std::nullopt, fallback);
      overload.append(overload.empty() ? "scalar_" : "_scalar_").append(name);
      indices.push_back(*index);
    }
    if (indices.size() < numbers.size()) continue;
    const c10::FunctionSchema twin =
        schema.cloneWithArguments(std::move(arguments)).cloneWithName(schema.name(), overload);
    const auto kernel = [indices, target = schema.overload_name()](const Invocation& invoked) {
      number_kernel(invoked, target, indices);
    };
    library.def(c10::FunctionSchema(twin), {at::Tag::pt2_compliant_tag});
    library.impl(c10::toString(twin.operator_name()).c_str(),
                 c10::DispatchKey::CompositeImplicitAutograd, boxed(op, twin, kernel));
  }
}

void define(torch::Library& library, const Operator& op, Delivery delivery) {
  const c10::FunctionSchema schema = schema_of(op, delivery);
  const std::string name = c10::toString(schema.operator_name());
  library.def(c10::FunctionSchema(schema), {at::Tag::pt2_compliant_tag});
  const auto implement = [&](c10::DispatchKey key, auto kernel) {
    library.impl(name.c_str(), key, boxed(op, schema, kernel));
  };
  for (const Backend& backend : kBackends) implement(backend.key, computing_kernel);
  if (delivery == Delivery::kOut) {
    implement(c10::DispatchKey::Autograd, no_derivative_kernel);
    library.impl(name.c_str(), c10::DispatchKey::ADInplaceOrView,
                 torch::autograd::autogradNotImplementedInplaceOrViewFallback());
    implement(c10::DispatchKey::Meta, copying_kernel);
    implement(c10::DispatchKey::Functionalize, copying_kernel);
    return;
  }
  library.impl(name.c_str(), c10::DispatchKey::Autograd, autograd_kernel(op, schema));
  implement(c10::DispatchKey::Meta, meta_kernel);
  if (op.swaps.empty()) return;
  for (const c10::DeviceType device : {c10::kCPU, c10::kCUDA, c10::kMPS}) {
    const c10::DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(device);
    if (find_aten(op.swaps[0]).hasKernelForDispatchKey(key))
      implement(key, [device](const Invocation& invoked) { autocast_kernel(invoked, device); });
  }
}

// As in torch, two results that have no names have no `out=`.
std::vector<Delivery> deliveries_of(const Operator& op) {
  std::vector<Delivery> deliveries{Delivery::kPlain};
  if (op.is_public() && (op.returns != Returns::kBoth || !op.result_names.empty()))
    deliveries.push_back(Delivery::kOut);
  if (op.is_scan()) deliveries.push_back(Delivery::kState);
  return deliveries;
}

// The table as a list of dicts, which lanefold/_table.py reads.
void describe_operators(const c10::OperatorHandle& /*handle*/, torch::jit::Stack* stack) {
  using Names = std::vector<std::string>;
  const c10::impl::GenericList rows(c10::AnyType::get());
  for (const Operator& op : operators()) {
    const c10::impl::GenericDict row(c10::StringType::get(), c10::AnyType::get());
    row.insert("name", op.name);
    row.insert("overload", op.overload);
    row.insert("is_public", op.is_public());
    row.insert("is_scan", op.is_scan());
    row.insert("fold", plan::name_of(op.fold));
    row.insert("of_nothing", op.of_nothing);
    row.insert("selects", op.typing == Typing::kInputs);
    row.insert("casts_to_bool", op.typing == Typing::kTruth || op.typing == Typing::kCounted);
    row.insert("returns_positions", op.returns_positions());
    row.insert("out_sets_dtype", op.out_sets_dtype());
    row.insert("over_dims", op.over_dims != nullptr ? op.over_dims : c10::IValue());
    row.insert("result_names", Names(op.result_names.begin(), op.result_names.end()));
    row.insert("swaps", Names(op.swaps.begin(), op.swaps.end()));
    for (const Delivery delivery : deliveries_of(op)) {
      const c10::FunctionSchema schema = schema_of(op, delivery);
      row.insert(kDeliveryNames[static_cast<size_t>(delivery)], schema.overload_name());
      row.insert("input", schema.arguments()[Signature(schema).input].name());
    }
    rows.push_back(row);
  }
  stack->emplace_back(rows);
}

}  // namespace

TORCH_LIBRARY(lanefold, library) {
  for (const Operator& op : operators()) {
    for (const Delivery delivery : deliveries_of(op)) define(library, op, delivery);
  }
  // These come last, as torch tries overloads in order and would read a 0-d tensor as a number.
  for (const Operator& op : operators()) {
    if (!op.is_public()) continue;
    for (const Delivery delivery : deliveries_of(op))
      define_numbers(library, op, schema_of(op, delivery));
  }
  for (const Operator& op : operators())
    define_shard_steps(library, op, schema_of(op, Delivery::kPlain));
  define_derivatives(library);
  library.def("_operators() -> Any[]",
              torch::CppFunction::makeFromBoxedFunction<describe_operators>());
  library.def("_tune", tune);
  library.def("_instruction_set", [] { return std::string(cpu::instruction_set().name); });
}

// A twin of each overload, which takes the same arguments and only says what they come to.
TORCH_LIBRARY(lanefold_resolve, library) {
  const c10::FunctionSchema fields =
      torch::schema("fields() -> (int[] dims, SymInt[] shape, SymInt[] end_shape, str[] dtypes)");
  for (const Operator& op : operators()) {
    for (const Delivery delivery : deliveries_of(op)) {
      const c10::FunctionSchema schema = schema_of(op, delivery);
      library.def(schema.cloneWithReturns(fields.returns()), boxed(op, schema, resolving_kernel));
    }
  }
}

}  // namespace lanefold::ops
