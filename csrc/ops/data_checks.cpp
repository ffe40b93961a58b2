#include "ops/data_checks.h"

#include "ops/devices.h"

namespace lanefold::ops {
namespace {

// `untyped_storage().resize_()` frees a tensor's memory and leaves its shape, as FSDP does.
void check_storage(const Call& call, const Tensor& x, const char* name) {
  if (x.numel() == 0) return;
  const size_t needed = x.is_contiguous()
                            ? (x.storage_offset() + x.numel()) * x.itemsize()
                            : at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize(),
                                                               x.storage_offset());
  TORCH_CHECK(needed <= x.storage().nbytes(), call.op.name, "(): ", name, " needs ", needed,
              " bytes of storage, but has ", x.storage().nbytes(),
              ", so its data is not allocated");
}

void check_storages(const Call& call) {
  const Request& request = call.request;
  for (const auto& [x, name] : {std::pair{&request.input, "the input"},
                                {request.gain, "a"},
                                {request.third, "weight"},
                                {request.flags, call.flags_name()},
                                {request.initial, "initial"},
                                {request.offsets, "offsets"}}) {
    if (x != nullptr) check_storage(call, *x, name);
  }
  for (const Tensor* out : request.outs) {
    // To resize one of another shape gives it storage.
    if (out->sizes() == at::IntArrayRef(call.shape)) check_storage(call, *out, "out");
  }
  if (request.application == nullptr) return;
  for (const Tensor& x : request.application->inputs) check_storage(call, x, "an input");
  for (const Tensor& x : request.application->initials) check_storage(call, x, "initial");
}

void check_offsets(const Call& call) {
  if (call.request.offsets == nullptr || asserts(call.request.input.device())) return;
  const Tensor on_host = call.request.offsets->cpu().contiguous();
  AT_DISPATCH_INDEX_TYPES(on_host.scalar_type(), "offsets", [&] {
    const index_t* const first = on_host.const_data_ptr<index_t>();
    const index_t* const last = first + call.segments;
    TORCH_CHECK_VALUE(*first == 0 && *last == call.length, call.op.name,
                      "(): offsets must go from 0 to ", call.length, ", but go from ", *first,
                      " to ", *last);
    const index_t* const drop = std::is_sorted_until(first, last + 1);
    TORCH_CHECK_VALUE(drop > last, call.op.name, "(): offsets must not decrease, but offsets[",
                      drop - first, "] is ", *drop, " after ", drop[-1]);
  });
}

// The initial values that give the right results once they are clamped to an integer type. Those
// are the type's own, and any that lose to every element, if each result has an element and a tie
// does not go to the initial value.
Pair<i64> allowed_integers(const Call& call, at::ScalarType type) {
  const auto [lowest, highest] = plan::range_of(dtype_of(type));
  const Request& request = call.request;
  if ((call.length == 0 && !request.is_shard) || request.selects() || request.options.exclusive ||
      request.options.include_initial) {
    return {lowest, highest};
  }
  switch (call.fold) {
    case Fold::kMax:
    case Fold::kCummax:
    case Fold::kRunningMax: return {std::numeric_limits<i64>::min(), highest};
    case Fold::kMin:
    case Fold::kCummin:
    case Fold::kRunningMin: return {lowest, std::numeric_limits<i64>::max()};
    default: return {lowest, highest};
  }
}

// Whether `initial` must be compared with integers whose range it may exceed. Sums and products
// need no such care, as they wrap.
bool needs_range(const Call& call, const Tensor& initial, at::ScalarType type) {
  return call.op.typing != Typing::kPromoted && at::isIntegralType(type, /*includeBool=*/true) &&
         at::promoteTypes(initial.scalar_type(), type) != type;
}

// Whether a sum or a product would be spoilt if `initial` rounded to an infinity. An extreme or a
// log-sum would not, as it would round the same way.
bool needs_finite(const Call& call, const Tensor& initial, at::ScalarType type) {
  return (call.op.typing == Typing::kPromoted || call.op.typing == Typing::kGated) &&
         at::toRealValueType(initial.scalar_type()) == at::kDouble &&
         at::toRealValueType(type) == at::kFloat;
}

bool overflows_float(double x) { return std::isfinite(x) && std::isinf(static_cast<float>(x)); }

void check_initial(const Call& call, const Tensor& initial, at::ScalarType type) {
  const auto complaint = [&] {
    return c10::str(call.op.name, "(): initial cannot be converted to ", type, " without overflow");
  };
  if (needs_range(call, initial, type)) {
    const auto [lowest, highest] = allowed_integers(call, type);
    if (is_number(initial)) {
      const i64 value = initial.item().toLong();
      TORCH_CHECK(lowest <= value && value <= highest, complaint());
    } else {
      const Tensor values = initial.to(at::kLong);
      at::_assert_async(values.clamp(lowest, highest).eq(values).all(), complaint());
    }
  } else if (needs_finite(call, initial, type)) {
    if (is_number(initial)) {
      const c10::complex<double> value = initial.item().toComplexDouble();
      TORCH_CHECK(!overflows_float(value.real()) && !overflows_float(value.imag()), complaint());
    } else {
      at::_assert_async(initial.to(type).isfinite().eq(initial.isfinite()).all(), complaint());
    }
  }
}

at::ScalarType initial_type(const Call& call) {
  return call.accumulator(runs_on_host(call.request.input.device()));
}

void check_initials(const Call& call) {
  const Request& request = call.request;
  if (request.initial != nullptr) check_initial(call, *request.initial, initial_type(call));
  if (request.application == nullptr) return;
  for (size_t k = 0; k < request.application->initials.size(); ++k)
    check_initial(call, request.application->initials[k], at::toOpMathType(call.dtypes[k]));
}

}  // namespace

void check_data(const Call& call) {
  check_storages(call);
  check_offsets(call);
  check_initials(call);
}

Tensor initial_value(const Call& call, const Tensor& initial) {
  const at::ScalarType type = initial_type(call);
  if (!needs_range(call, initial, type)) return initial.to(type);
  const auto [lowest, highest] = plan::range_of(dtype_of(type));
  if (!is_number(initial)) return initial.to(at::kLong).clamp(lowest, highest).to(type);
  return at::scalar_tensor(std::clamp<int64_t>(initial.item().toLong(), lowest, highest), type);
}

}  // namespace lanefold::ops
