// torch.ops.lanefold: each operator, and its `out=` form.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "cpu/kernels.h"
#include "ops/devices.h"
#include "ops/execute.h"

namespace lanefold::ops {
namespace {

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const Operator& op, const c10::FunctionSchema& schema) : op_(op), signature_(schema) {}

  void operator()(const c10::OperatorHandle& /*handle*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const Request request = signature_.read(*stack);
    signature_.answer(*stack, execute(Call(op_, request)));
  }

 private:
  const Operator& op_;
  Signature signature_;
};

c10::FunctionSchema schema_of(const Operator& op, bool out) {
  std::string overload = op.overload;
  std::string arguments = "Tensor self";
  if (*op.arguments != '\0') arguments.append(", ").append(op.arguments);
  const bool pair = op.returns == Returns::kBoth;
  std::string returns = pair ? "(Tensor, Tensor)" : "Tensor";
  if (out) {
    overload += overload.empty() ? "out" : "_out";
    if (arguments.find('*') == std::string::npos) arguments += ", *";
    arguments += pair ? ", Tensor(a!) values, Tensor(b!) indices" : ", Tensor(a!) out";
    returns = pair ? "(Tensor(a!), Tensor(b!))" : "Tensor(a!)";
  }
  const std::string name = op.name + (overload.empty() ? "" : "." + overload);
  return torch::schema((name + "(" + arguments + ") -> " + returns).c_str());
}

void define(torch::Library& library, const Operator& op, bool out) {
  const c10::FunctionSchema schema = schema_of(op, out);
  const std::string name = c10::toString(schema.operator_name());
  library.def(c10::FunctionSchema(schema));
  const auto implement = [&](c10::DispatchKey key, torch::CppFunction function) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  for (const Backend& backend : kBackends) {
    implement(backend.key,
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op, schema)));
  }
  implement(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  if (out) {
    implement(c10::DispatchKey::ADInplaceOrView,
              torch::autograd::autogradNotImplementedInplaceOrViewFallback());
  }
}

}  // namespace

TORCH_LIBRARY(lanefold, library) {
  for (const Operator& op : operators()) {
    define(library, op, false);
    // As in torch, var_mean and std_mean have no `out=`.
    if (op.returns != Returns::kBoth || op.divisor == Divisor::kNone) define(library, op, true);
  }
  library.def("_instruction_set", [] { return std::string(cpu::instruction_set().name); });
}

}  // namespace lanefold::ops
