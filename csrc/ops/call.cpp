#include "ops/call.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/WrapDimMinimal.h>

namespace lanefold::ops {

std::optional<plan::Dtype> find_dtype(at::ScalarType type) {
  switch (type) {
#define LF_CASE(name, ...) \
  case at::ScalarType::name: return plan::Dtype::k##name;
    LF_DTYPES(LF_CASE)
#undef LF_CASE
    default: return std::nullopt;
  }
}

at::ScalarType scalar_type_of(plan::Dtype dtype) {
#define LF_NAMED(name, ...) at::ScalarType::name,
  constexpr at::ScalarType kTypes[] = {LF_DTYPES(LF_NAMED)};
#undef LF_NAMED
  return kTypes[static_cast<int>(dtype)];
}

std::optional<at::ScalarType> unsupported_dtype(const Operator& op, const Request& request) {
  const at::ScalarType input = request.input.scalar_type();
  const auto lacks = [&](at::ScalarType type) {
    return !find_dtype(type) ||
           (at::isComplexType(type) && (!op.takes_complex || request.application != nullptr));
  };
  // No kernel drops an imaginary part, or casts NaN to an integer.
  const auto lacks_cast_to = [&](at::ScalarType type) {
    return lacks(type) || (at::isComplexType(input) && !at::isComplexType(type)) ||
           (op.fold == Fold::kNansum && at::isFloatingType(input) && !at::isFloatingType(type));
  };
  if (lacks(input)) return input;
  for (const at::Tensor* extra : {request.gain, request.third, request.initial}) {
    if (extra != nullptr && !find_dtype(extra->scalar_type())) return extra->scalar_type();
  }
  if (const auto dtype = requested_dtype(op, request); dtype && lacks_cast_to(*dtype)) return dtype;
  for (const at::Tensor* out : request.outs) {
    if (lacks(out->scalar_type())) return out->scalar_type();
  }
  return std::nullopt;
}

Fold fold_for(const Operator& op, const Request& request) {
  const double order = request.order;
  if (order == 2) return op.fold;
  // From this order on, a norm rounds to the size of its extreme element.
  const bool doubles =
      at::toRealValueType(request.dtype.value_or(request.input.scalar_type())) == at::kDouble;
  const bool vast = std::abs(order) >= (doubles ? 0x1p57 : 0x1p28) &&
                    (request.is_shard || request.input.sym_numel().maybe_as_int() != 0);
  if (vast || std::isinf(order)) return order > 0 ? Fold::kNormMax : Fold::kNormMin;
  return order == 0 ? Fold::kNorm0 : order == 1 ? Fold::kNorm1 : Fold::kNormP;
}

std::bitset<64> folded_dims(const Operator& op, const Request& request) {
  std::bitset<64> folded;
  const int64_t rank = request.input.dim();
  TORCH_CHECK(std::cmp_less_equal(rank, folded.size()), op.name, "(): only tensors with up to ",
              folded.size(), " dims are supported");
  // To torch an empty list means all dims, but none where the result is a truth value.
  if (request.dims.empty() && !(request.empty_list && op.typing == Typing::kTruth)) folded.set();
  for (const int64_t given : request.dims) {
    const int64_t dim = c10::maybe_wrap_dim(given, rank);
    TORCH_CHECK(!folded[dim], "dim ", dim, " appears multiple times in the list of dims");
    folded.set(dim);
  }
  return folded;
}

std::optional<at::ScalarType> requested_dtype(const Operator& op, const Request& request) {
  if (request.dtype || request.outs.empty() || !op.out_sets_dtype()) return request.dtype;
  return request.outs[0]->scalar_type();
}

void check_out_device(const Operator& op, const at::Tensor& out, const at::Tensor& input) {
  TORCH_CHECK(out.device() == input.device(), op.name, "(): Expected out tensor to have device ",
              input.device(), ", but got ", out.device(), " instead");
}

Call::Call(const Operator& op, const Request& request)
    : op(op), request(request), fold(fold_for(op, request)), element(request.input.scalar_type()) {
  if (const auto dtype = unsupported_dtype(op, request)) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, op.name, "(): lanefold has no kernel for dtype ", *dtype,
                                " on an input of ", element);
  }
  TORCH_CHECK(!std::isnan(request.order), op.name, "(): ord must be a real number");
  resolve_dtypes();
  resolve_dims();
  check_options();
  const bool may_be_empty = request.selects() || request.initial != nullptr || request.is_shard;
  TORCH_CHECK(length > 0 || may_be_empty || (request.order >= 0 && fold != Fold::kNormMax), op.name,
              "(): cannot compute the ", request.order, " norm of no elements");
  // The norm of one element is its magnitude, even if a power of that would overflow.
  if (op.typing == Typing::kNormed && length == 1 && fold != Fold::kNorm0 && !may_be_empty)
    fold = Fold::kNormMax;
  if (!is_scan() && op.typing == Typing::kInputs && !may_be_empty) check_not_empty();
  check_outs();
}

void Call::resolve_dims() {
  const at::IntArrayRef sizes = request.input.sizes();
  const auto rank = static_cast<int64_t>(sizes.size());
  folded = folded_dims(op, request);
  // Stock's logsumexp refuses an empty list of dims, except in these cases.
  TORCH_CHECK(!request.empty_list || fold != Fold::kLogsumexp || request.keepdim ||
                  request.input.numel() == 0 || rank == 0,
              op.name, "(): dim must not be empty");
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (!folded[dim]) continue;
    length *= sizes[dim];
    if (!request.dims.empty()) axis = dim;
  }
  if (request.offsets != nullptr) {
    const at::Tensor& offsets = *request.offsets;
    TORCH_CHECK_TYPE(offsets.scalar_type() == at::kInt || offsets.scalar_type() == at::kLong,
                     op.name, "(): offsets must be int32 or int64, but are ",
                     offsets.scalar_type());
    TORCH_CHECK_VALUE(offsets.dim() == 1 && offsets.numel() > (length > 0 ? 1 : 0), op.name,
                      "(): offsets must be 1-D and go from 0 to ", length, ", but have shape ",
                      offsets.sizes());
    TORCH_CHECK_VALUE(rank > 0 && (is_scan() || rank == 1 || request.dims.size() == 1), op.name,
                      "(): offsets need exactly one dim");
    segments = offsets.numel() - 1;
  }
  TORCH_CHECK_VALUE(!request.options.include_initial || (!request.dims.empty() && rank > 0),
                    op.name, "(): include_initial needs a dim");
  shape = result_shape(sizes, segments);
}

void Call::check_options() const {
  const Options& options = request.options;
  TORCH_CHECK_VALUE(!(options.exclusive && options.include_initial), op.name,
                    "(): give either exclusive or include_initial, not both");
  TORCH_CHECK_VALUE(!options.include_initial || !request.selects(), op.name,
                    "(): include_initial does not go with offsets or reset");
  TORCH_CHECK_VALUE(!is_scan() || request.offsets == nullptr || request.flags == nullptr, op.name,
                    "(): give either offsets or reset, not both");
  TORCH_CHECK_NOT_IMPLEMENTED(!options.ignore_nan || !request.input.is_complex(), op.name,
                              "(): ignore_nan does not take complex input");

  const auto check = [&](const at::Tensor& x, const char* name, at::IntArrayRef target,
                         bool number) {
    TORCH_CHECK(x.device() == request.input.device() || (number && is_number(x)), op.name,
                "(): ", name, " is on ", x.device(), ", but the input is on ",
                request.input.device());
    TORCH_CHECK(at::is_expandable_to(x.sizes(), target), op.name, "(): ", name, " has shape ",
                x.sizes(), ", which does not broadcast to ", target);
  };
  const at::IntArrayRef sizes = request.input.sizes();
  if (request.gain != nullptr) check(*request.gain, "a", sizes, true);
  if (request.third != nullptr) check(*request.third, "weight", sizes, false);
  if (request.offsets != nullptr)
    check(*request.offsets, "offsets", request.offsets->sizes(), false);
  if (request.flags != nullptr) {
    TORCH_CHECK_TYPE(request.flags->scalar_type() == at::kBool, op.name, "(): ", flags_name(),
                     " must be bool, but is ", request.flags->scalar_type());
    check(*request.flags, flags_name(), sizes, false);
  }
  const bool own = op.typing == Typing::kOwn;
  for (size_t k = 0; k < (own ? dtypes.size() : 1) && request.initial_of(k) != nullptr; ++k) {
    const at::Tensor& initial = *request.initial_of(k);
    const at::ScalarType target = own ? dtypes[k] : element;
    TORCH_CHECK_TYPE(at::canCast(initial.scalar_type(), target == at::kBool ? at::kLong : target),
                     op.name, "(): an initial value of ", initial.scalar_type(),
                     " can't be cast to ", target);
    check(initial, "initial", end_shape(sizes, segments), true);
  }
}

at::ScalarType Call::accumulator(bool widens) const {
  if (op.typing == Typing::kInputs) return element;
  if (at::isIntegralType(element, /*includeBool=*/op.typing == Typing::kCounted)) return at::kLong;
  if (widens && at::toRealValueType(element) == at::kFloat)
    return at::promoteTypes(element, at::kDouble);
  return at::toOpMathType(element);
}

c10::SmallVector<at::ScalarType, 2> Call::state_dtypes(bool widens) const {
  if (!request.options.return_state) return {};
  if (op.typing != Typing::kOwn) return {accumulator(widens)};
  c10::SmallVector<at::ScalarType, 2> states;
  for (const at::ScalarType dtype : dtypes) states.push_back(at::toOpMathType(dtype));
  return states;
}

void Call::resolve_dtypes() {
  const at::ScalarType input = request.input.scalar_type();
  const auto inexact = [](at::ScalarType type) {
    return at::isFloatingType(type) || at::isComplexType(type);
  };
  const auto need_floating = [&](at::ScalarType type) {
    TORCH_CHECK_NOT_IMPLEMENTED(inexact(type), op.name,
                                "(): needs a floating point dtype, but got ", type);
  };
  const std::optional<at::ScalarType> requested = requested_dtype(op, request);

  switch (op.typing) {
    case Typing::kAveraged: {
      need_floating(request.dtype.value_or(input));
      const at::ScalarType result = requested.value_or(input);
      TORCH_CHECK(inexact(result), op.name, "(): result type ", input,
                  " can't be cast to the desired output type ", result);
      // As in stock on the CPU, a mean rounds no element to 16 bits, and a variance rounds none.
      if (result != input) {
        element = op.normaliser == Normaliser::kCount ? at::toOpMathType(result)
                                                      : at::promoteTypes(input, result);
      }
      dtypes.assign(op.returns == Returns::kBoth ? 2 : 1, result);
      return;
    }
    case Typing::kPromoted:
      element = requested.value_or(inexact(input) ? input : at::kLong);
      // Integers have no NaN to skip.
      if (fold == Fold::kNansum && !inexact(element)) fold = Fold::kTotal;
      break;
    case Typing::kNormed:
      need_floating(input);
      element = request.dtype.value_or(input);
      need_floating(element);
      TORCH_CHECK(at::promoteTypes(input, element) == element, op.name, "(): the input's dtype ",
                  input, " would be narrowed to ", element);
      TORCH_CHECK(at::isComplexType(element) == at::isComplexType(input), op.name,
                  "(): dtype should be real for real inputs");
      dtypes.push_back(at::toRealValueType(element));
      return;
    case Typing::kFloating: need_floating(input); break;
    case Typing::kGated:
      need_floating(input);
      element = at::native::result_type(*request.gain, request.input);
      TORCH_CHECK_NOT_IMPLEMENTED(find_dtype(element), op.name,
                                  "(): lanefold has no kernel for dtype ", element);
      break;
    case Typing::kFloated:
      if (!inexact(input)) element = c10::get_default_dtype_as_scalartype();
      break;
    case Typing::kTruth: {
      const at::Tensor& like = request.outs.empty() ? request.input : *request.outs[0];
      element = at::kBool;
      dtypes.push_back(like.scalar_type() == at::kByte ? at::kByte : at::kBool);
      return;
    }
    case Typing::kCounted:
      element = at::kBool;
      dtypes.push_back(at::kLong);
      return;
    case Typing::kOwn:
      for (int k = 0; k < request.application->program.results; ++k) {
        dtypes.push_back(scalar_type_of(request.application->program.fields[k]));
      }
      return;
    case Typing::kInputs: break;
  }

  // Stock has no such kernels, but needs none for a scan that has no step to take.
  const bool steps = is_scan() && request.input.dim() > 0 && request.input.numel() > 0;
  const bool refuses_bool = op.typing == Typing::kPromoted ? steps : op.returns == Returns::kSecond;
  TORCH_CHECK_NOT_IMPLEMENTED(element != at::kBool || !refuses_bool, op.name,
                              "(): does not support bool");

  if (op.returns != Returns::kSecond) dtypes.push_back(element);
  if (op.returns != Returns::kFirst) dtypes.push_back(op.returns_positions() ? at::kLong : element);
}

void Call::check_not_empty() const {
  if (length > 0) return;
  const char* const complaint =
      "(): Expected reduction dim to be specified for input.numel() == 0.";
  TORCH_CHECK(!request.dims.empty() || op.returns == Returns::kSecond, op.name, complaint);
  TORCH_CHECK_INDEX(!request.dims.empty(), op.name, complaint);
  for (const int64_t dim : request.dims) {
    TORCH_CHECK_INDEX(request.input.size(dim) > 0, op.name, "(): Expected reduction dim ", dim,
                      " to have non-zero size.");
  }
}

void Call::check_outs() const {
  TORCH_CHECK_TYPE(request.outs.empty() || request.outs.size() == dtypes.size(), op.name,
                   "(): out must have one tensor for each of ", dtypes.size(), " results");
  for (size_t k = 0; k < request.outs.size(); ++k) {
    const at::Tensor& out = *request.outs[k];
    for (size_t other = 0; other < k; ++other) {
      const at::MemOverlapStatus overlap = at::get_overlap_status(out, *request.outs[other]);
      TORCH_CHECK_VALUE(
          overlap != at::MemOverlapStatus::Full && overlap != at::MemOverlapStatus::Partial,
          op.name, "(): two out tensors must not overlap");
    }
    TORCH_CHECK(out.scalar_type() == dtypes[k], op.name, "(): Expected out tensor to have dtype ",
                dtypes[k], ", but got ", out.scalar_type(), " instead");
    check_out_device(op, out, request.input);
    if (out.sizes() != at::IntArrayRef(shape)) continue;  // it will get fresh strides
    at::assert_no_internal_overlap(out);
    if (is_scan() && op.typing == Typing::kPromoted) {
      at::assert_no_partial_overlap(out, request.input);
    }
  }
}

}  // namespace lanefold::ops
