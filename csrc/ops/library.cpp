// torch.ops.lanefold: each operator, and its `out=` form.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "cpu/kernels.h"
#include "ops/autograd.h"
#include "ops/devices.h"
#include "ops/execute.h"
#include "ops/transforms.h"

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
    const char* const outs = op.fold == plan::Fold::kMinMax
                                 ? ", Tensor(a!) min, Tensor(b!) max"
                                 : ", Tensor(a!) values, Tensor(b!) indices";
    arguments += pair ? outs : ", Tensor(a!) out";
    returns = pair ? "(Tensor(a!), Tensor(b!))" : "Tensor(a!)";
  }
  const std::string name = op.name + (overload.empty() ? "" : "." + overload);
  return torch::schema((name + "(" + arguments + ") -> " + returns).c_str());
}

void define(torch::Library& library, const Operator& op, bool out) {
  const c10::FunctionSchema schema = schema_of(op, out);
  const std::string name = c10::toString(schema.operator_name());
  library.def(c10::FunctionSchema(schema), {at::Tag::pt2_compliant_tag});
  const auto implement = [&](c10::DispatchKey key, torch::CppFunction function) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  for (const Backend& backend : kBackends) {
    implement(backend.key,
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op, schema)));
  }
  if (out) {
    // As in torch, `out=` has no gradient.
    implement(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
    implement(c10::DispatchKey::ADInplaceOrView,
              torch::autograd::autogradNotImplementedInplaceOrViewFallback());
    implement(c10::DispatchKey::Meta, copying_kernel(schema, op.overload));
    implement(c10::DispatchKey::Functionalize, copying_kernel(schema, op.overload));
    return;
  }
  implement(c10::DispatchKey::Autograd, autograd_kernel(op, schema));
  implement(c10::DispatchKey::Meta, meta_kernel(op, schema));
  for (const c10::DeviceType device : {c10::kCPU, c10::kCUDA, c10::kMPS}) {
    const c10::DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(device);
    if (find_aten(op.swaps[0]).hasKernelForDispatchKey(key))
      implement(key, autocast_kernel(schema, device));
  }
}

// The recurrence that scans' derivatives are made of, for two floating tensors of one shape.
at::Tensor run_recurrence(const at::Tensor& gain, const at::Tensor& bias, int64_t dim) {
  static const Operator op{.name = "_recurrence",
                           .fold = plan::Fold::kRecurrence,
                           .typing = Typing::kInputs,
                           .arguments = "",
                           .swaps = {},
                           .takes_complex = true};
  const at::Tensor pairs = at::complex(gain, bias);
  const Request request{.input = pairs, .dims = {dim}};
  return at::view_as_real(execute(Call(op, request))[0])
      .select(-1, 0)
      .clone(at::MemoryFormat::Contiguous);
}

void define_recurrence(torch::Library& library) {
  library.def("_recurrence(Tensor gain, Tensor bias, int dim) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  for (const Backend& backend : kBackends) library.impl("_recurrence", backend.key, run_recurrence);
  library.impl("_recurrence", c10::DispatchKey::Meta,
               [](const at::Tensor&, const at::Tensor& bias, int64_t) {
                 return bias.new_empty_symint(bias.sym_sizes());
               });
  library.impl("_recurrence", c10::DispatchKey::Autograd, recurrence_autograd_kernel());
}

}  // namespace

TORCH_LIBRARY(lanefold, library) {
  for (const Operator& op : operators()) {
    define(library, op, false);
    // As in torch, var_mean and std_mean have no `out=`.
    if (op.returns != Returns::kBoth || op.divisor == Divisor::kNone) define(library, op, true);
  }
  define_recurrence(library);
  library.def("_tune", tune);
  library.def("_instruction_set", [] { return std::string(cpu::instruction_set().name); });
}

}  // namespace lanefold::ops
