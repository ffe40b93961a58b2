// A scan's Jacobian is a linear recurrence, dy[t] = gain[t] dy[t - 1] + weight[t] dx[t]. Each
// operator gives only those two, and both directions follow.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "ops/derivatives.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using plan::Fold;

// With `dim=None`, all its tensors are flattened.
class Scan {
 public:
  Scan(const Linearisation& call, const Point& point)
      : call_(call),
        point_(point),
        flattens_(call.all_dims || call.scalar),
        dim_(flattens_ ? 0 : call.dims[0]),
        reverse_(call.options.reverse),
        lags_(call.options.exclusive || call.options.include_initial),
        reset_(flat(point.flags)) {
    if (call.is_linear()) return;
    if (call.fold == Fold::kRecurrence) {
      gain_ = flat_gain(point.values.gain);
      return;
    }
    const Tensor x = elements();
    if (call.fold == Fold::kCumprod) {
      gain_ = x;
      weight_ = before();
    } else if (call.fold == Fold::kLogcumsumexp) {
      const bool at_hand = !lags_ && point.results[0].scalar_type() == x.scalar_type();
      const Tensor after = at_hand ? flat(point.results[0]) : again({x}, false)[0];
      gain_ = share(before(), after);
      weight_ = share(x, after);
    } else if (call.op.typing != Typing::kInputs) {
      no_derivative(call);
    } else {
      const bool at_hand = !lags_ && call.op.returns == Returns::kBoth;
      const Tensor indices = at_hand ? flat(point.results[1]) : again({x}, false)[1];
      weight_ = indices == flat(positions(call, x.device()));
      gain_ = weight_.logical_not();
    }
  }

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    Tensor of_state = call_.options.return_state ? gradients.back() : Tensor();
    Tensor g = gradients[0];
    if (!g.defined()) {
      g = of_state.new_zeros_symint(call_.sizes);
    } else if (call_.options.include_initial) {
      of_state = plus(of_state, g.select(dim_, reverse_ ? 0 : -1));
      g = reverse_ ? g.slice(dim_, 1) : g.slice(dim_, 0, -1);
    }
    g = flat(weight_.defined() ? widened(g) : g);

    const bool has_ends =
        point_.offsets.defined() && (of_state.defined() || point_.values.initial.defined());
    const bool fuses = gain_.defined() && !lags_ && !has_ends &&
                       are_final({g, of_state, gain_, reset_, point_.offsets, point_.results[0]});
    Variables result = fuses ? fused(g, of_state, wanted) : composed(g, of_state, wanted);
    result.input = unflat(weighted(result.input, conjugate(weight_)));
    result.gain = unflat(result.gain);
    return result;
  }

  Tensors tangents(const Variables& tangents) const {
    const Tensor& result = point_.results[0];
    Tensor push = flat(tangents.input);
    if (push.defined()) push = weighted(widened(call_.cast ? push.to(*call_.cast) : push), weight_);
    if (tangents.gain.defined()) push = plus(push, flat_gain(tangents.gain) * before());
    push = push.defined() ? push.to(widened(result).scalar_type())
                          : flat(widened(result).new_zeros_symint(call_.sizes));
    Tensors changes = carry(gain_, push, tangents.initial, reset_, call_.options);
    if (flattens_) changes[0] = unflat(changes[0]);
    return changes;
  }

 private:
  Tensor flat(const Tensor& x) const {
    return flattens_ && x.defined() ? x.expand_symint(call_.sizes).reshape(-1) : x;
  }
  Tensor flat_gain(const Tensor& x) const { return x.dim() == 0 ? x : flat(x); }
  Tensor unflat(const Tensor& x) const {
    if (!flattens_ || !x.defined()) return x;
    return call_.scalar ? x.squeeze(0) : x.reshape_symint(call_.sizes);
  }

  Tensor elements() const {
    const Tensor& x = point_.values.input;
    return widened(flat(call_.cast ? x.to(*call_.cast) : x));
  }

  // The call once more, unrounded.
  Tensors again(torch::jit::Stack arguments, bool exclusive) const {
    return call_op(call_.op.name, "", std::move(arguments),
                   {{"dim", dim_},
                    {"initial", point_.values.initial},
                    {"reset", reset_},
                    {"offsets", point_.offsets},
                    {"reverse", reverse_},
                    {"exclusive", exclusive}});
  }

  // What each element is combined with.
  Tensor before() const {
    return (call_.fold == Fold::kRecurrence ? again({gain_, elements()}, true)
                                            : again({elements()}, true))[0];
  }

  // A recurrence, or with no gain a sum.
  Tensors carry(const Tensor& gain, const Tensor& x, const Tensor& initial, const Tensor& reset,
                Options options) const {
    Keywords keywords{{"dim", dim_},
                      {"initial", initial},
                      {"reset", reset},
                      {"offsets", point_.offsets},
                      {"reverse", options.reverse},
                      {"exclusive", options.exclusive},
                      {"include_initial", options.include_initial}};
    if (options.return_state) keywords["return_state"] = true;
    const char* const overload = options.return_state ? "state" : "";
    return gain.defined() ? call_op("linear_recurrence", overload, {gain, x}, keywords)
                          : call_op("cumsum", overload, {x}, keywords);
  }

  // The reset mask with all the dims of `like`, and its full length.
  Tensor full_reset(const Tensor& like) const {
    Tensor reset = reset_;
    while (reset.dim() < like.dim()) reset = reset.unsqueeze(0);
    c10::SymDimVector shape(reset.sym_sizes());
    shape[dim_] = like.sym_size(dim_);
    return reset.expand_symint(shape);
  }

  // The first position, in the direction of travel, as a dim of one element or none.
  Tensor opening(const Tensor& x) const {
    return reverse_ ? x.slice(dim_, -1) : x.slice(dim_, 0, 1);
  }

  // The gradient of what comes before an element is a scan from the other end. Its segments begin
  // one place past where the call's do.
  Variables composed(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    Tensor reset;
    if (reset_.defined()) {
      const Tensor mask = full_reset(g);
      const Tensor none = at::zeros_like(opening(mask));
      reset = reverse_ ? at::cat({none, mask.slice(dim_, 0, -1)}, dim_)
                       : at::cat({mask.slice(dim_, 1), none}, dim_);
    }
    const Tensor gain = conjugate(gain_);
    const Options backwards{
        .reverse = !reverse_, .exclusive = lags_ || gain.defined(), .return_state = wanted.initial};
    const Tensors scanned = carry(gain, lags_ ? g : weighted(g, gain), of_state, reset, backwards);

    Variables result{gain.defined() && !lags_ ? scanned[0] + g : scanned[0], {}, {}};
    if (wanted.gain) result.gain = result.input * before().conj();
    if (wanted.initial) {
      result.initial = scanned[1];
      if (reset.defined())
        result.initial = at::where(opening(full_reset(g)).any(dim_), 0, result.initial);
    }
    return result;
  }

  Tensor heads_of_segments(const Tensor& like) const {
    const Tensor borders =
        at::zeros_symint({like.sym_size(dim_) + 1}, like.options().dtype(at::kBool))
            .index_fill(0, point_.offsets.to(at::kLong), true);
    Tensor heads = reverse_ ? borders.slice(0, 1) : borders.slice(0, 0, -1);
    while (heads.dim() < like.dim() - dim_) heads = heads.unsqueeze(-1);
    return heads;
  }

  // The same in one pass, which itself has no derivative.
  Variables fused(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    torch::jit::Stack arguments{gain_, g};
    if (wanted.gain) arguments.emplace_back(flat(point_.results[0]));
    Keywords keywords{{"dim", dim_},
                      {"initial", of_state},
                      {"reverse", !reverse_},
                      {"reset", point_.offsets.defined() ? heads_of_segments(g) : reset_}};
    if (wanted.initial) keywords["return_state"] = true;
    const char* const overloads[2][2] = {{"", "state"}, {"weighted", "weighted_state"}};
    const Tensors scanned =
        call_op("_adjoint", overloads[wanted.gain][wanted.initial], std::move(arguments), keywords);

    const Variables result{scanned[0], wanted.gain ? scanned[1] : Tensor(),
                           wanted.initial ? scanned.back() : Tensor()};
    // The first gain multiplied the initial value, which is not among the results.
    if (const Tensor& initial = point_.values.initial; wanted.gain && initial.defined()) {
      const Tensor first = opening(result.input).movedim(dim_, 0) * initial.conj();
      const Tensor unreset = reset_.defined() ? opening(full_reset(g)).logical_not() : Tensor();
      opening(result.gain).copy_(weighted(first.movedim(0, dim_), unreset));
    }
    return result;
  }

  const Linearisation& call_;
  const Point& point_;
  bool flattens_;
  int64_t dim_;
  bool reverse_;
  bool lags_;  // whether a result leaves out its own element
  Tensor reset_;
  Tensor gain_;    // 1 if undefined
  Tensor weight_;  // likewise
};

}  // namespace

Variables scan_gradients(const Linearisation& call, const Point& point, at::TensorList gradients,
                         Wanted wanted) {
  return Scan(call, point).gradients(gradients, wanted);
}

Tensors scan_tangents(const Linearisation& call, const Point& point, const Variables& tangents) {
  return Scan(call, point).tangents(tangents);
}

}  // namespace lanefold::ops
