#include "ops/derivatives.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include <bit>

#include "ops/call.h"
#include "ops/devices.h"
#include "ops/doubts.h"

namespace lanefold::ops {

Linearisation::Linearisation(const Operator& op, const Request& request)
    : op(op),
      fold(fold_for(op, request)),
      sizes(request.input.sym_sizes()),
      scalar(sizes.empty()),
      keepdim(request.keepdim),
      correction(request.correction),
      order(request.order),
      options(request.options),
      dtype(request.input.scalar_type()),
      cast(request.dtype),
      is_shard(request.is_shard),
      shards(request) {
  if (scalar) sizes.emplace_back(1);
  const std::bitset<64> folded = folded_dims(op, request);
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (folded[dim]) dims.push_back(dim);
  }
}

bool Linearisation::is_linear() const {
  return (fold == Fold::kTotal && !options.ignore_nan) || fold == Fold::kCumsum;
}

bool Linearisation::has_any_slopes() const {
  return fold == Fold::kCumprod || fold == Fold::kRecurrence || fold == Fold::kProd ||
         fold == Fold::kMoments || fold == Fold::kLogsumexp || fold == Fold::kNorm2 ||
         fold == Fold::kNormP;
}

c10::SymInt Linearisation::length() const {
  c10::SymInt count = 1;
  for (const int64_t dim : dims) count *= sizes[dim];
  return count;
}

Tensors call_op(const std::string& name, const std::string& overload, torch::jit::Stack arguments,
                const Keywords& keywords) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("lanefold::" + name).c_str(),
                                                                 overload.c_str());
  // torch's own way to do this reads the sizes of an optional tensor, which fixes symbolic ones.
  for (const c10::Argument& argument :
       at::ArrayRef(op.schema().arguments()).slice(arguments.size())) {
    const auto given = keywords.find(argument.name());
    const bool absent = given == keywords.end() ||
                        (given->second.isTensor() && !given->second.toTensor().defined());
    arguments.push_back(absent ? argument.default_value().value_or(c10::IValue()) : given->second);
  }
  op.callBoxed(arguments);
  Tensors results;
  for (const c10::IValue& result : arguments[0].isList() ? arguments[0].toListRef() : arguments)
    results.push_back(result.toTensor());
  return results;
}

Tensor no_derivative(const Linearisation& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, call.op.name, "(): lanefold has no derivative for this");
}

bool are_final(at::TensorList tensors) {
  constexpr c10::DispatchKeySet kTransforms({c10::DispatchKey::FuncTorchBatched,
                                             c10::DispatchKey::FuncTorchGradWrapper,
                                             c10::DispatchKey::Batched});
  return !at::GradMode::is_enabled() && std::ranges::none_of(tensors, [&](const Tensor& x) {
    return x.defined() && (x.key_set().has_any(kTransforms) || x._fw_grad(0).defined());
  });
}

bool are_plain(at::TensorList tensors) {
  return are_final(tensors) && std::ranges::none_of(tensors, [](const Tensor& x) {
           return x.defined() && at::isTensorSubclassLike(x);
         });
}

bool are_readable(at::TensorList tensors) {
  return are_plain(tensors) && std::ranges::all_of(tensors, [](const Tensor& x) {
           return !x.defined() || runs_on_host(x.device());
         });
}

bool has_values(const Tensor& x) {
  return !at::isTensorSubclassLike(x) && runs_on_host(x.device());
}

// The vmap of `is_grads_batched` has no rule for `detach`.
Tensor constant(const Tensor& x) {
  if (!x.defined()) return x;
  if (!x.key_set().has(c10::DispatchKey::Batched)) return x.detach();
  const at::NoGradGuard backward;
  const at::AutoFwGradMode forward(false);
  return x.clone();
}

bool is_surely_finite(const Tensor& x) {
  if (!has_values(x)) return false;
  if (is_small(x)) return holds_throughout(x, [](auto value) { return std::isfinite(value); });
  const auto total = call_op("sum", "", {constant(x)}, {})[0].item<c10::complex<double>>();
  return std::isfinite(total.real() + total.imag());
}

Tensors despite_overflow(const c10::SymInt& count, at::TensorList changes,
                         c10::function_ref<Tensors(at::TensorList)> linear) {
  Tensors results = linear(changes);
  const auto stands = [](const Tensor& x) { return !x.defined() || is_surely_finite(x); };
  if (std::ranges::all_of(results, stands)) return results;

  const auto most = static_cast<uint64_t>(count.maybe_as_int().value_or(i64{1} << kHeadroom));
  const double room = 8 * static_cast<double>(std::bit_ceil(most));
  Tensors smaller;
  for (const Tensor& change : changes)
    smaller.push_back(change.defined() ? widened(change) / room : change);
  const Tensors again = linear(smaller);
  for (size_t k = 0; k < results.size(); ++k) {
    if (results[k].defined())
      results[k] = at::where(results[k].isfinite(), results[k], again[k] * room);
  }
  return results;
}

Tensor widened(const Tensor& x) {
  return x.defined() && x.is_floating_point() ? x.to(at::toOpMathType(x.scalar_type())) : x;
}

Tensor conjugate(const Tensor& x) { return x.defined() ? x.conj() : x; }

Tensor masked_product(const Tensor& x, const Tensor& factor) {
  if (!x.defined() || !factor.defined()) return x;
  return factor.scalar_type() == at::kBool ? at::where(factor, x, 0) : x * factor;
}

Tensor plus(const Tensor& a, const Tensor& b) { return !a.defined() ? b : b.defined() ? a + b : a; }

Tensor stopped_by_zeros(const Tensor& x, at::TensorList factors) {
  if (is_surely_finite(x)) return x;
  Tensor zero = factors[0] == 0;
  for (const Tensor& factor : factors.slice(1)) zero = zero.logical_or(factor == 0);
  // Any other 0 must stay as it came, for it has a derivative.
  return at::where(x.isnan().logical_and(zero), 0, x);
}

Tensor slope_times(const Tensor& a, const Tensor& b) { return stopped_by_zeros(a * b, {a, b}); }

Tensor positions(const Linearisation& call, at::Device device) {
  c10::SymDimVector shape(call.sizes.size(), 1);
  for (const int64_t dim : call.dims) shape[dim] = call.sizes[dim];
  return at::arange(call.length(), at::TensorOptions(at::kLong).device(device)).view_symint(shape);
}

}  // namespace lanefold::ops
