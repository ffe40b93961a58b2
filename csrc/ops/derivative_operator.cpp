#include "ops/derivative_operator.h"

#include "ops/nodes.h"

namespace lanefold::ops {
namespace {

using torch::jit::Stack;

// A change is a step of a variable, or the gradient of a result. The operator maps the gradients to
// those of the variables, and the steps to the tangents of the results. That is a symmetric matrix,
// so the gradient of the changes is the same operator again.
constexpr const char* kSchema =
    "_derivatives(Tensor self, Tensor? a, Tensor? initial, Tensor first, Tensor? second, "
    "Tensor? of_self, Tensor? of_a, Tensor? of_initial, Tensor? of_first, Tensor? of_second, "
    "Tensor? flags, Tensor? offsets, str name, str overload, int[] dim, bool keepdim, "
    "float correction, float ord, ScalarType? dtype, bool[5] options, bool[5] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)";

// Something for each of a call's three variables and then its two results.
constexpr size_t kVariables = 3;
constexpr size_t kSlots = 5;
using Slots = std::array<Tensor, kSlots>;
using Mask = std::array<bool, kSlots>;

bool any_defined(at::TensorList tensors) { return std::ranges::any_of(tensors, &Tensor::defined); }
bool has_steps(const Slots& x) { return any_defined({x.data(), kVariables}); }
bool has_gradients(const Slots& x) { return any_defined(at::TensorList(x).slice(kVariables)); }
Variables variables_of(const Slots& x) { return {x[0], x[1], x[2]}; }
Wanted variables_of(const Mask& x) { return {x[0], x[1], x[2]}; }

// Either part may be empty.
Slots slots_of(const Variables& variables, at::TensorList results) {
  Slots slots{variables.input, variables.gain, variables.initial};
  std::ranges::copy(results, slots.begin() + kVariables);
  return slots;
}

Tensor tensor_in(const c10::IValue& x) { return x.isTensor() ? x.toTensor() : Tensor(); }

// The slots that lie in a row, on a stack or among tensors.
Slots slots_at(const auto* first) {
  Slots slots;
  std::transform(first, first + kSlots, slots.begin(), tensor_in);
  return slots;
}

Slots operator+(Slots a, const Slots& b) {
  for (size_t k = 0; k < kSlots; ++k) a[k] = plus(a[k], b[k]);
  return a;
}

// A call at the point where it is differentiated. Its results are constants.
struct Site {
  Linearisation call;
  Slots values;
  Tensor flags;
  Tensor offsets;

  // The operator.
  Slots derivatives(const Slots& changes, const Mask& wanted) const {
    static const c10::OperatorHandle handle =
        c10::Dispatcher::singleton().findSchemaOrThrow("lanefold::_derivatives", "");
    Stack stack;
    const auto push = [&](at::TensorList tensors) {
      for (const Tensor& x : tensors) stack.push_back(x.defined() ? c10::IValue(x) : c10::IValue());
    };
    push(values);
    push(changes);
    push({flags, offsets});
    std::array<bool, std::size(kOptions)> options{};
    for (size_t k = 0; k < options.size(); ++k) options[k] = call.options.*kOptions[k].second;
    torch::jit::push(stack, call.op.name, call.op.overload, at::IntArrayRef(call.dims),
                     call.keepdim, call.correction, call.order, call.cast, options, wanted);
    handle.callBoxed(stack);
    return slots_at(stack.data());
  }

  // Its kernel.
  Slots first_order(const Slots& changes, const Mask& wanted) const {
    return found(changes, wanted, find_gradients, find_tangents);
  }

  // How its results change as the variables move by the steps in `along`.
  Slots second_order(const Slots& changes, const Slots& along, const Mask& wanted) const {
    if (!call.has_any_slopes() || !has_steps(along)) return {};
    return found(changes, wanted, find_gradient_changes, find_tangent_changes, variables_of(along));
  }

 private:
  at::TensorList results_of(const Slots& x) const {
    return {x.data() + kVariables, values.back().defined() ? size_t{2} : size_t{1}};
  }

  // What is wanted of the gradients and the tangents, each in the shape of its value. Both formulas
  // get `along` as their last argument, if there is one.
  Slots found(const Slots& changes, const Mask& wanted, const auto& gradients, const auto& tangents,
              const auto&... along) const {
    const Point point{variables_of(values), flags, offsets, {}, results_of(values)};
    Tensors of_results;
    Variables of_variables;
    if (has_steps(changes) && (wanted[3] || wanted[4]))
      of_results = tangents(call, point, variables_of(changes), along...);
    if (has_gradients(changes) && (wanted[0] || wanted[1] || wanted[2]))
      of_variables = gradients(call, point, results_of(changes), variables_of(wanted), along...);
    Slots slots = slots_of(of_variables, of_results);
    for (size_t k = 0; k < kSlots; ++k)
      slots[k] = wanted[k] ? conformed(slots[k], Form(values[k])) : Tensor();
    return slots;
  }
};

struct Arguments {
  Site site;
  Slots changes;
  Mask wanted;

  // Whether the results vary with a variable. A false edge in the graph would send zeros to
  // whatever made that variable, which could turn them into NaN, or find that its own graph had
  // been freed.
  bool vary_with(size_t variable) const {
    const auto takes_part = [&](size_t k) {
      return changes[k].defined() ||
             (wanted[k] && (k < kVariables ? has_gradients(changes) : has_steps(changes)));
    };
    switch (site.call.fold) {
      // These are linear in all but their gains.
      case Fold::kRecurrence: return variable == 1 || takes_part(1);
      case Fold::kCumprod:
      case Fold::kProd: return variable == 0 || takes_part(0);
      // The second result is a mean.
      case Fold::kMoments: return takes_part(kVariables);
      // As in torch, a sign has a derivative of zero.
      case Fold::kNorm1:
      case Fold::kNormMax:
      case Fold::kNormMin: return true;
      default: return site.call.has_any_slopes();
    }
  }
};

constexpr size_t kArgumentCount = 21;

Arguments read(const Stack& stack) {
  const c10::IValue* const arguments = torch::jit::last(stack, kArgumentCount).data();
  const Slots values = slots_at(arguments);
  const c10::IValue* const rest = arguments + (2 * kSlots);

  const auto op = std::ranges::find_if(operators(), [&](const Operator& op) {
    return rest[2].toStringRef() == op.name && rest[3].toStringRef() == op.overload;
  });
  TORCH_CHECK_VALUE(op != operators().end(), "_derivatives(): lanefold has no operator ",
                    rest[2].toStringRef());
  Request request{.input = values[0],
                  .dims = rest[4].toDimVector(),
                  .keepdim = rest[5].toBool(),
                  .dtype = rest[8].toOptional<at::ScalarType>(),
                  .correction = rest[6].toDouble(),
                  .order = rest[7].toDouble()};
  const auto options = rest[9].to<std::array<bool, std::size(kOptions)>>();
  for (size_t k = 0; k < options.size(); ++k) request.options.*kOptions[k].second = options[k];
  const Linearisation call(*op, request);
  TORCH_CHECK_VALUE(call.has_any_slopes() || !op->is_scan(), "_derivatives(): does not serve ",
                    op->name);
  TORCH_CHECK_VALUE(!request.dims.empty(), "_derivatives(): dim must name every folded dim");
  const bool has_second = op->returns == Returns::kBoth || call.options.return_state;
  TORCH_CHECK_VALUE(values.back().defined() == has_second, "_derivatives(): ", op->name, " has ",
                    has_second ? 2 : 1, " results");
  return {{call, values, tensor_in(rest[0]), tensor_in(rest[1])},
          slots_at(arguments + kSlots),
          rest[10].to<Mask>()};
}

void answer(Stack& stack, const Slots& results) {
  torch::jit::drop(stack, kArgumentCount);
  stack.insert(stack.end(), results.begin(), results.end());
}

// A wanted result is new, contiguous, and of the shape and the dtype of its value.
void kernel(const c10::OperatorHandle& /*handle*/, Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const at::NoGradGuard backward;
  const at::AutoFwGradMode forward(false);
  const auto [site, changes, wanted] = read(*stack);
  for (size_t k = kVariables; k < kSlots; ++k) {
    TORCH_CHECK_VALUE(!changes[k].defined() || changes[k].sizes() == site.values[k].sizes(),
                      "_derivatives(): a gradient must have the shape of its result");
  }
  Slots results = site.first_order(changes, wanted);
  for (size_t k = 0; k < kSlots; ++k) {
    if (!wanted[k]) continue;
    Tensor& x = results[k];
    const Tensor& value = site.values[k];
    if (!x.defined()) x = site.values[0].new_zeros(value.sizes(), value.scalar_type());
    // Only small slopes can pass a change on as it is.
    const bool copies =
        !site.call.has_any_slopes() || !x.is_contiguous() || x.is_conj() || x.is_neg();
    x = x.to(value.scalar_type(), false, copies, at::MemoryFormat::Contiguous);
  }
  answer(*stack, results);
}

void shape_kernel(const c10::OperatorHandle& /*handle*/, Stack* stack) {
  const auto [site, changes, wanted] = read(*stack);
  Slots results;
  for (size_t k = 0; k < kSlots; ++k) {
    const Tensor& value = site.values[k];
    if (wanted[k])
      results[k] = site.values[0].new_empty_symint(value.sym_sizes(), value.scalar_type());
  }
  answer(*stack, results);
}

// Its inputs are the variables and then the changes.
class DerivativesNode final : public SavingNode {
 public:
  explicit DerivativesNode(const Arguments& given) : call_(given.site.call) {
    Site site = given.site;
    // Tangents are found as the call is made, and its results may yet be changed in place. So may
    // all that small slopes come from, as torch keeps only the slopes. A sum's values are
    // stand-ins.
    const bool curves = call_.has_any_slopes();
    for (size_t k = 0; k < kSlots; ++k) {
      Tensor& x = site.values[k];
      const bool copies = curves ? k >= kVariables && has_steps(given.changes) : !call_.is_linear();
      if (x.defined() && copies) x = constant(x).clone();
    }
    const Slots changes = curves ? given.changes : Slots();
    for (const Slots& tensors : {site.values, changes, Slots{site.flags, site.offsets}}) {
      for (const Tensor& x : tensors) saved_.emplace_back(x, /*is_output=*/false);
    }
  }

  std::string name() const override { return "lanefold::_derivativesBackward"; }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const std::scoped_lock lock(mutex_);
    variable_list found(kVariables + kSlots);
    if (!any_defined(gradients)) return found;
    const variable_list saved = unpack();
    const Site site{call_, slots_at(saved.data()), saved[2 * kSlots], saved[(2 * kSlots) + 1]};
    const Slots changes = slots_at(&saved[kSlots]);
    const Slots given = slots_at(gradients.data());
    Mask of_variables{};
    Mask of_changes{};
    for (size_t k = 0; k < kSlots; ++k) {
      of_variables[k] = k < kVariables && task_should_compute_output(k);
      of_changes[k] = task_should_compute_output(kVariables + k);
    }

    // A Hessian is symmetric, so a gradient serves as a step.
    const Slots curved = site.second_order(changes, given, of_variables) +
                         site.second_order(given, changes, of_variables);
    for (size_t k = 0; k < kVariables; ++k) {
      // No later step turns these zeros into NaN.
      const bool is_flat = of_variables[k] && !curved[k].defined();
      found[k] = is_flat ? at::_efficientzerotensor_symint(saved[k].sym_sizes(), saved[k].options())
                         : curved[k];
    }
    if (std::ranges::count(of_changes, true) > 0)
      std::ranges::copy(site.derivatives(given, of_changes), found.begin() + kVariables);
    return found;
  }

 private:
  Linearisation call_;
};

void set_tangents(Arguments given, const Slots& results) {
  Slots along;
  Slots of_changes;
  for (size_t k = 0; k < kSlots; ++k) {
    along[k] = take_tangent(given.site.values[k]);
    of_changes[k] = take_tangent(given.changes[k]);
  }
  Slots tangents = given.site.second_order(given.changes, along, given.wanted);
  if (any_defined(of_changes))
    tangents = tangents + given.site.derivatives(of_changes, given.wanted);
  for (size_t k = 0; k < kSlots; ++k) {
    if (tangents[k].defined())
      results[k]._set_fw_grad(tangents[k].to(results[k].scalar_type()), 0, /*is_inplace_op=*/false);
  }
}

void autograd_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
  const Arguments given = read(*stack);
  redispatch(handle, keys, *stack);
  const Slots results = slots_at(torch::jit::last(*stack, kSlots).data());
  variable_list inputs(given.site.values.begin(), given.site.values.begin() + kVariables);
  inputs.insert(inputs.end(), given.changes.begin(), given.changes.end());
  const bool has_tangents = std::ranges::any_of(inputs, has_tangent);
  for (size_t k = 0; k < kVariables; ++k) {
    if (!given.vary_with(k)) inputs[k].reset();
  }
  if (torch::autograd::compute_requires_grad(inputs)) {
    const NodePointer node = make_node<DerivativesNode>(inputs, given);
    for (const Tensor& result : results) torch::autograd::set_history(result, node);
  }
  if (has_tangents) set_tangents(given, results);
}

Site site_of(const Linearisation& call, const Point& point) {
  Tensors results;
  for (const Tensor& result : point.results) results.push_back(constant(result));
  return {call, slots_of(point.values, results), point.flags, point.offsets};
}

}  // namespace

void define_derivatives(torch::Library& library) {
  using torch::CppFunction;
  library.def(kSchema, {at::Tag::pt2_compliant_tag});
  library.impl("_derivatives", c10::DispatchKey::CompositeExplicitAutograd,
               CppFunction::makeFromBoxedFunction<kernel>());
  library.impl("_derivatives", c10::DispatchKey::Meta,
               CppFunction::makeFromBoxedFunction<shape_kernel>());
  library.impl("_derivatives", c10::DispatchKey::Autograd,
               CppFunction::makeFromBoxedFunction<autograd_kernel>());
}

bool needs_operator(const Linearisation& call, at::TensorList saved, at::TensorList gradients) {
  if (call.has_any_slopes()) return !are_final(saved) || !are_final(gradients);
  // Small slopes need it only to sum the broadcast of a gradient. Those of a complex norm turn with
  // the elements, which no formula says.
  const bool turns = call.op.typing == Typing::kNormed && at::isComplexType(call.dtype);
  return !call.op.is_scan() && !turns && torch::autograd::compute_requires_grad(gradients);
}

Variables gradients_by_operator(const Linearisation& call, const Point& point,
                                at::TensorList gradients, Wanted wanted) {
  return variables_of(
      site_of(call, point)
          .derivatives(slots_of({}, gradients), {wanted.input, wanted.gain, wanted.initial}));
}

Tensors tangents_by_operator(const Linearisation& call, const Point& point,
                             const Variables& steps) {
  const Slots found =
      site_of(call, point)
          .derivatives(slots_of(steps, {}), {false, false, false, true, point.results.size() > 1});
  return {found.begin() + kVariables, found.end()};
}

}  // namespace lanefold::ops
