#include "ops/execute.h"

#include <ATen/native/Resize.h>

#include "ops/binding.h"
#include "ops/data_checks.h"
#include "ops/devices.h"

namespace lanefold::ops {
namespace {

// Whether `out` must wait for a copy, as writing it could change an element that is still to be
// read. A scan reads each element before it writes that same place.
bool needs_temporary(const Call& call, const Tensor& out) {
  const Request& request = call.request;
  const Tensor& input = request.input;
  const auto is_alias = [&](const Tensor* x) { return x != nullptr && out.is_alias_of(*x); };
  if (std::ranges::any_of(request.extras(), is_alias)) return true;
  if (const Application* application = request.application) {
    const auto aliases = [&](const Tensor& x) { return out.is_alias_of(x); };
    if (std::ranges::any_of(application->inputs, aliases) ||
        std::ranges::any_of(application->initials, aliases))
      return true;
  }
  // The CPU writes a flattened scan's results contiguously.
  if (call.is_scan() && request.dims.empty() && !out.is_contiguous()) return true;
  if (!out.is_alias_of(input)) return false;
  return !call.is_scan() || out.const_data_ptr() != input.const_data_ptr() ||
         out.dtype() != input.dtype() || out.sizes() != input.sizes() ||
         out.strides() != input.strides() || request.options.include_initial;
}

// What a fold of no elements gives as the result k, which is not a position.
at::Scalar identity(const Call& call, size_t k) {
  if (call.op.typing == Typing::kOwn) return call.request.application->identities[k];
  if (call.request.order < 0) return INFINITY;
  const double value =
      k == 1 ? call.op.second_of_nothing.value_or(call.op.of_nothing) : call.op.of_nothing;
  if (!std::isinf(value) || at::isFloatingType(call.element)) return value;
  const Pair<i64> range = plan::range_of(dtype_of(call.element));
  return static_cast<int64_t>(value > 0 ? range.y : range.x);
}

// Fills result k, or a part of it, with what comes before any element.
void fill_initial(const Call& call, const Tensor& result, size_t k) {
  const bool is_state = k >= call.dtypes.size();
  if (is_state) k -= call.dtypes.size();  // a state begins as its result does
  if (!is_state && k + 1 == call.dtypes.size() && call.op.returns_positions()) {
    result.fill_(-1);
  } else if (const Tensor* initial = call.request.initial_of(k)) {
    is_number(*initial) ? result.fill_(initial->to(result.scalar_type()).item())
                        : result.copy_(*initial);
  } else {
    const at::Scalar value = identity(call, k);
    (result.is_complex() && std::isnan(value.toDouble()) ? at::view_as_real(result) : result)
        .fill_(value);
  }
}

// `include_initial` makes an inclusive scan, one place further on.
void fill(const Call& call, const Tensors& results) {
  const Request& request = call.request;
  const bool empty = request.input.numel() == 0;
  if (!empty && !request.options.include_initial) return fold(call, results);
  Tensors rest = results;
  for (size_t k = 0; request.options.include_initial && k < call.dtypes.size(); ++k) {
    rest[k] = results[k].narrow(call.axis, request.options.reverse ? 0 : 1, call.length);
  }
  if (!empty) fold(call, rest);
  for (size_t k = 0; k < results.size(); ++k) {
    if (request.options.include_initial && k < call.dtypes.size()) {
      fill_initial(call, results[k].select(call.axis, request.options.reverse ? call.length : 0),
                   k);
    } else if (empty && results[k].numel() > 0) {
      fill_initial(call, results[k], k);
    }
  }
}

}  // namespace

Tensors execute(const Call& call) {
  const Request& request = call.request;
  const at::Device device = request.input.device();
  const std::string* const cause = refusal(device);
  TORCH_CHECK(cause == nullptr, "lanefold.", call.op.name, "(): ", *cause);
  check_data(call);
  const bool copies = std::ranges::any_of(
      request.outs, [&](const Tensor* out) { return needs_temporary(call, *out); });
  const bool direct = !request.outs.empty() && !copies;

  Tensors results;
  for (size_t k = 0; k < call.dtypes.size(); ++k) {
    if (direct) at::native::resize_output(*request.outs[k], call.shape);
    results.push_back(direct ? *request.outs[k] : allocate(call.shape, call.dtypes[k], device));
  }
  for (const at::ScalarType dtype : call.state_dtypes(runs_on_host(device))) {
    results.push_back(
        allocate(call.end_shape(request.input.sizes(), call.segments), dtype, device));
  }

  const int64_t count = request.input.numel() > 0 ? call.length : 0;
  if (call.op.normaliser == Normaliser::kFreedom &&
      static_cast<double>(count) <= request.correction && !request.selects()) {
    TORCH_WARN(call.op.name, "(): degrees of freedom is <= 0. Correction should be strictly less ",
               "than the reduction factor (input numel divided by output numel).");
  }
  fill(call, results);

  for (size_t k = 0; copies && k < request.outs.size(); ++k) {
    at::native::resize_output(*request.outs[k], call.shape);
    results[k] = request.outs[k]->copy_(results[k]);
  }
  return results;
}

}  // namespace lanefold::ops
