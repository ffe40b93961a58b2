// What the derivatives of all scans share: the direction, the segments and the ends of a call.
#pragma once

#include "ops/derivatives.h"

namespace lanefold::ops {

// A scan's dim, direction and resets. The gradient of a scan is a scan from the other end, called
// its adjoint. Users' scans get theirs from here too; see own_derivatives.cpp.
class Route {
 public:
  Route(int64_t dim, bool reverse, Tensor reset)
      : dim_(dim), reverse_(reverse), reset_(std::move(reset)) {}

  // With `include_initial`, the last result is the state. This returns the rest, then the state.
  std::tuple<Tensor, Tensor> split_off_state(const Tensor& g) const {
    return {reverse_ ? g.slice(dim_, 1) : g.slice(dim_, 0, -1), g.select(dim_, reverse_ ? 0 : -1)};
  }

  // The adjoint's segments begin one place past where the scan's do.
  Tensor adjoint_reset(const Tensor& like) const {
    return reset_.defined() ? following(full(reset_, like)) : Tensor();
  }

  // A reset at the first position discards the initial value.
  Tensor unless_reset(const Tensor& of_initial, const Tensor& like) const {
    if (!reset_.defined()) return of_initial;
    return at::where(first_slice(full(reset_, like)).any(dim_), 0, of_initial);
  }

 protected:
  // The mask with as many dims as `like`, and as long as `like` along the scan.
  Tensor full(Tensor mask, const Tensor& like) const {
    while (mask.dim() < like.dim()) mask = mask.unsqueeze(0);
    c10::SymDimVector shape(mask.sym_sizes());
    shape[dim_] = like.sym_size(dim_);
    return mask.expand_symint(shape);
  }

  // The first position in the direction of travel, as a slice, which is empty if the dim is.
  Tensor first_slice(const Tensor& x) const {
    return reverse_ ? x.slice(dim_, -1) : x.slice(dim_, 0, 1);
  }

  // What x has at the next position. The last position gets 0.
  Tensor following(const Tensor& x) const {
    const Tensor none = at::zeros_like(first_slice(x));
    return reverse_ ? at::cat({none, x.slice(dim_, 0, -1)}, dim_)
                    : at::cat({x.slice(dim_, 1), none}, dim_);
  }

  int64_t dim_;
  bool reverse_;
  Tensor reset_;
};

// The route of a built-in scan. With `dim=None`, all its tensors are flattened.
class Travel : protected Route {
 protected:
  Travel(const Linearisation& call, const Point& point)
      : Route(call.dims[0], call.options.reverse, {}),
        call_(call),
        point_(point),
        flattens_(call.dims.size() > 1 || call.scalar),
        lags_(call.options.exclusive || call.options.include_initial),
        has_state_(call.options.return_state || call.options.include_initial) {
    reset_ = flat(point.flags);
  }

  // The gradient of each element's result, then that of the state, which may be undefined.
  std::pair<Tensor, Tensor> sort(at::TensorList gradients) const {
    const Tensor of_state = call_.options.return_state ? gradients.back() : Tensor();
    const Tensor& g = gradients[0];
    if (!g.defined()) return {flat(of_state.new_zeros_symint(call_.sizes)), of_state};
    if (!call_.options.include_initial) return {flat(g), of_state};
    const auto [of_rest, of_last] = split_off_state(g);
    return {of_rest, plus(of_state, of_last)};
  }

  // The inverse of `sort`, for tangents. `shown` has a tangent for each element.
  Tensors with_state(const Tensor& shown, const Tensor& state) const {
    if (!call_.options.include_initial) return {unflat(shown), state};
    const Tensor last = state.unsqueeze(dim_);
    return {at::cat({reverse_ ? last : shown, reverse_ ? shown : last}, dim_), state};
  }

  Tensor flat(const Tensor& x) const {
    return flattens_ && x.defined() ? x.expand_symint(call_.sizes).reshape(-1) : x;
  }
  Tensor unflat(const Tensor& x) const {
    if (!flattens_ || !x.defined()) return x;
    return call_.scalar ? x.squeeze(0) : x.reshape_symint(call_.sizes);
  }

  Tensor elements() const {
    const Tensor& x = point_.values.input;
    return widened(flat(call_.cast ? x.to(*call_.cast) : x));
  }

  Keywords keywords(const Tensor& initial, const Tensor& reset, Options options) const {
    Keywords keywords{{"dim", dim_},
                      {"initial", initial},
                      {"reset", reset},
                      {"offsets", point_.offsets},
                      {"reverse", options.reverse},
                      {"exclusive", options.exclusive},
                      {"include_initial", options.include_initial}};
    if (options.return_state) keywords["return_state"] = true;
    return keywords;
  }

  // Runs the scan again on wider arguments, so that its results are not rounded.
  Tensors again(torch::jit::Stack arguments, bool exclusive) const {
    return call_op(
        call_.op.name, "", std::move(arguments),
        keywords(point_.values.initial, reset_, {.reverse = reverse_, .exclusive = exclusive}));
  }

  const Linearisation& call_;
  const Point& point_;
  bool flattens_;
  bool lags_;  // whether a result leaves out its own element
  bool has_state_;
};

// What the scans share whose Jacobian is dy[t] = gain[t] dy[t - 1] + slope[t] dx[t]. The gradient
// of what comes before an element is then the same recurrence from the other end, its adjoint.
class LinearTravel : protected Travel {
 protected:
  using Travel::Travel;

  // The tangent of the elements, in the dtype that they are folded in.
  Tensor step(const Variables& tangents) const {
    const Tensor& result = point_.results[0];
    const at::ScalarType dtype = at::toOpMathType(result.scalar_type());
    return flat(tangents.input.defined() ? tangents.input.to(dtype)
                                         : result.new_zeros_symint(call_.sizes, dtype));
  }

  // Where a segment begins, or undefined if there is only one.
  Tensor heads(const Tensor& like) const {
    if (!point_.offsets.defined()) return reset_;
    const Tensor borders =
        at::zeros_symint({like.sym_size(dim_) + 1}, like.options().dtype(at::kBool))
            .index_fill(0, point_.offsets.to(at::kLong), true);
    Tensor heads = reverse_ ? borders.slice(0, 1) : borders.slice(0, 0, -1);
    while (heads.dim() < like.dim() - dim_) heads = heads.unsqueeze(-1);
    return heads;
  }

  // The keywords that make an ordinary scan the adjoint.
  Keywords backwards(const Tensor& g, const Tensor& of_state, bool exclusive, Wanted wanted) const {
    return keywords(of_state, adjoint_reset(g),
                    {.reverse = !reverse_, .exclusive = exclusive, .return_state = wanted.initial});
  }

  // Whether `_adjoint` can serve. It has no derivative, and no initial value or state per segment.
  bool fuses(at::TensorList tensors, const Tensor& of_state) const {
    const bool has_ends =
        point_.offsets.defined() && (of_state.defined() || point_.values.initial.defined());
    return !has_ends && are_final(tensors) &&
           are_final({of_state, reset_, point_.offsets, point_.results[0]});
  }

  // The adjoint of an inclusive scan. Given the results h, it also differentiates the later gains.
  Variables adjoint(const Tensor& gain, const Tensor& g, const Tensor& of_state, const Tensor& h,
                    Wanted wanted) const {
    torch::jit::Stack arguments{gain, g};
    if (h.defined()) arguments.emplace_back(h);
    Keywords keywords{
        {"dim", dim_}, {"initial", of_state}, {"reverse", !reverse_}, {"reset", heads(g)}};
    if (wanted.initial) keywords["return_state"] = true;
    const char* const overloads[2][2] = {{"", "state"}, {"weighted", "weighted_state"}};
    const Tensors scanned =
        call_op("_adjoint", overloads[h.defined()][wanted.initial], std::move(arguments), keywords);
    return {scanned[0], h.defined() ? scanned[1] : Tensor(),
            wanted.initial ? scanned.back() : Tensor()};
  }

  // The norm of each line of x, which may be broadcast, in the shape of those of `like`.
  Tensor norms(Tensor x, double order, const Tensor& like, const Tensor& where = {}) const {
    while (x.dim() < like.dim()) x = x.unsqueeze(0);
    at::DimVector shape(like.sizes());
    shape[dim_] = 1;
    return widened(call_op("vector_norm", "", {x, order, at::IntArrayRef(dim_), true},
                           {{"where", where}})[0])
        .expand(shape);
  }

  // The sure gradients for the doubtful lines, and the quick ones for the rest. A quick one also
  // stands where the two agree, so that one segment's NaN changes no bit of another's gradient.
  Variables picked(const Tensor& doubtful, const Variables& sure, const Variables& quick) const {
    const auto pick = [](const Tensor& mask, const Tensor& first, const Tensor& second) {
      if (!first.defined()) return first;
      const bool doubles = at::toRealValueType(first.scalar_type()) == at::kDouble;
      const Tensor agrees = at::isclose(second.to(first), first, doubles ? 0x1p-51 : 0x1p-22, 0);
      return at::where(mask.logical_and(agrees.logical_not()), first, second);
    };
    return {pick(doubtful, sure.input, quick.input), pick(doubtful, sure.gain, quick.gain),
            pick(doubtful.squeeze(dim_), sure.initial, quick.initial)};
  }
};

}  // namespace lanefold::ops
