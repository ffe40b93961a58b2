// The derivatives of scans. Most have a linear recurrence for a Jacobian. An extreme's selects.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "ops/derivatives.h"
#include "ops/devices.h"

namespace lanefold::ops {
namespace {

using at::Tensor;
using plan::Fold;

// How a call travels. With `dim=None`, all its tensors are flattened.
class Travel {
 protected:
  Travel(const Linearisation& call, const Point& point)
      : call_(call),
        point_(point),
        flattens_(call.all_dims || call.scalar),
        dim_(flattens_ ? 0 : call.dims[0]),
        reverse_(call.options.reverse),
        lags_(call.options.exclusive || call.options.include_initial),
        reset_(flat(point.flags)) {}

  // The gradients of the results and of the state, which may be undefined.
  std::pair<Tensor, Tensor> sort(at::TensorList gradients) const {
    const Tensor of_state = call_.options.return_state ? gradients.back() : Tensor();
    const Tensor& g = gradients[0];
    if (!g.defined()) return {flat(of_state.new_zeros_symint(call_.sizes)), of_state};
    if (!call_.options.include_initial) return {flat(g), of_state};
    return {reverse_ ? g.slice(dim_, 1) : g.slice(dim_, 0, -1),
            plus(of_state, g.select(dim_, reverse_ ? 0 : -1))};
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

  const Linearisation& call_;
  const Point& point_;
  bool flattens_;
  int64_t dim_;
  bool reverse_;
  bool lags_;  // whether a result leaves out its own element
  Tensor reset_;
};

// dy[t] = gain[t] dy[t - 1] + weight[t] dx[t]. Each operator gives only those two, and both
// directions follow.
class Scan : Travel {
 public:
  Scan(const Linearisation& call, const Point& point) : Travel(call, point) {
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
    } else {
      no_derivative(call);
    }
  }

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    auto [g, of_state] = sort(gradients);
    if (weight_.defined()) g = widened(g);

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
  Tensor flat_gain(const Tensor& x) const { return x.dim() == 0 ? x : flat(x); }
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

  Tensor gain_;    // 1 if undefined
  Tensor weight_;  // likewise
};

// Each result is a copy of one source: an element, the initial value of its segment, or nothing.
// Those lie along the dim in that order. Gains of 0 and 1 would turn an infinity into NaN.
class RunningExtreme : Travel {
 public:
  RunningExtreme(const Linearisation& call, const Point& point)
      : Travel(call, point),
        length_(flat(point.values.input).sym_size(dim_)),
        segments_(point.offsets.defined() ? point.offsets.sym_size(0) - 1 : c10::SymInt(1)),
        has_state_(call.options.return_state || call.options.include_initial) {}

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    auto [g, of_state] = sort(gradients);
    g = widened(g);
    Tensor sources = this->sources(lags_);
    const bool all_elements = !lags_ && !point_.values.initial.defined() && !of_state.defined();
    // A scatter adds with no spare digits, and on a GPU in no fixed order. So but for the CPU's
    // short lines, each source gets one term, and zeros.
    constexpr int64_t kShortLine = 256;
    if (!runs_on_host(g.device()) || length_.maybe_as_int().value_or(kShortLine) >= kShortLine) {
      const Tensor first = total_runs(g, sources);
      if (all_elements) return {unflat(g), {}, {}};
      sources = at::where(first, sources, places());
    }
    const auto add = [&](const Tensor& total, const Tensor& to, const Tensor& x) {
      return are_final({total, to, x}) ? total.scatter_add_(dim_, to, x)
                                       : total.scatter_add(dim_, to, x);
    };
    Tensor total = add(zeros(g, all_elements ? length_ : length_ + segments_ + 1), sources, g);
    if (of_state.defined()) total = add(total, sources_of_states(), with_dim(of_state.to(g)));
    return {unflat(total.narrow_symint(dim_, 0, length_)),
            {},
            wanted.initial ? as_end(total.narrow_symint(dim_, length_, segments_)) : Tensor()};
  }

  Tensors tangents(const Variables& tangents) const {
    const Tensor x = flat(point_.values.input);
    Tensor seeds = zeros(x, segments_);
    if (tangents.initial.defined()) seeds = with_dim(as_end(seeds) + tangents.initial.to(x));
    const Tensor all = at::cat(
        {tangents.input.defined() ? flat(tangents.input) : zeros(x, length_), seeds, zeros(x, 1)},
        dim_);
    Tensor shown = all.gather(dim_, sources(lags_));
    if (!has_state_) return {unflat(shown)};
    const Tensor state = all.gather(dim_, sources_of_states());
    if (call_.options.include_initial)
      shown = at::cat({reverse_ ? state : shown, reverse_ ? shown : state}, dim_);
    return {unflat(shown), as_end(state)};
  }

 private:
  Tensor with_dim(const Tensor& x) const {
    return point_.offsets.defined() ? x : x.unsqueeze(dim_);
  }
  Tensor as_end(const Tensor& x) const { return point_.offsets.defined() ? x : x.squeeze(dim_); }

  Tensor zeros(const Tensor& like, const c10::SymInt& length) const {
    c10::SymDimVector shape(like.sym_sizes());
    shape[dim_] = length;
    return like.new_zeros_symint(shape);
  }

  Tensor places() const { return flat(positions(call_, point_.values.input.device())); }

  Tensor borders() const {
    if (point_.offsets.defined()) return point_.offsets.to(at::kLong);
    return at::arange(2, point_.values.input.options().dtype(at::kLong)) * length_;
  }

  Tensor sources(bool exclusive) const {
    const bool at_hand =
        call_.op.returns == Returns::kBoth && !call_.options.include_initial && exclusive == lags_;
    Tensor indices = at_hand ? flat(point_.results[1]) : again({elements()}, exclusive)[1];
    if (!exclusive && !point_.values.initial.defined()) return indices;
    const Tensor ends = borders().slice(0, 1).contiguous();
    Tensor other = at::searchsorted(ends, places().contiguous(), false, /*right=*/true) + length_;
    if (reset_.defined()) other = at::where(reset_, length_ + segments_, other);
    return at::where(indices < 0, other, indices);
  }

  // A segment ends as its last element leaves it, or as it began if it has none.
  Tensor sources_of_states() const {
    const Tensor sources = this->sources(false);
    const Tensor begins = borders().slice(0, 0, -1);
    const Tensor ends = borders().slice(0, 1);
    const Tensor initials = at::arange(segments_, begins.options()) + length_;
    Tensor column = initials;
    while (column.dim() < sources.dim() - dim_) column = column.unsqueeze(-1);
    return at::cat({sources, zeros(sources, segments_) + column}, dim_)
        .index_select(dim_, at::where(begins == ends, initials, reverse_ ? begins : ends - 1));
  }

  // Moves the sum of g over each run of one source to the run's first place, which it returns.
  Tensor total_runs(Tensor& g, const Tensor& sources) const {
    const Tensor changes = sources.slice(dim_, 1) != sources.slice(dim_, 0, -1);
    const Tensor edge = at::ones_like(sources.slice(dim_, 0, 1), changes.options());
    Tensor first = at::cat({edge, changes}, dim_);
    Tensor last = at::cat({changes, edge}, dim_);
    if (reverse_) std::swap(first, last);
    g = weighted(call_op("cumsum", "", {g, dim_}, {{"reset", last}, {"reverse", !reverse_}})[0],
                 first);
    return first;
  }

  c10::SymInt length_;
  c10::SymInt segments_;
  bool has_state_;
};

}  // namespace

Variables scan_gradients(const Linearisation& call, const Point& point, at::TensorList gradients,
                         Wanted wanted) {
  if (call.op.typing == Typing::kInputs)
    return RunningExtreme(call, point).gradients(gradients, wanted);
  return Scan(call, point).gradients(gradients, wanted);
}

Tensors scan_tangents(const Linearisation& call, const Point& point, const Variables& tangents) {
  if (call.op.typing == Typing::kInputs) return RunningExtreme(call, point).tangents(tangents);
  return Scan(call, point).tangents(tangents);
}

}  // namespace lanefold::ops
