// The derivatives of scans. Most have a linear recurrence for a Jacobian. An extreme's selects.
#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "ops/devices.h"
#include "ops/doubts.h"
#include "ops/split.h"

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
        has_state_(call.options.return_state || call.options.include_initial),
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

  // The opposite, for tangents. `shown` has one for each element.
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
  bool has_state_;
  Tensor reset_;
};

// What the scans share whose Jacobian is dy[t] = gain[t] dy[t - 1] + weight[t] dx[t]. The gradient
// of what comes before an element is then the same recurrence from the other end, its adjoint.
class LinearTravel : protected Travel {
 protected:
  using Travel::Travel;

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

  // A mask with all the dims of `like`, and its full length.
  Tensor full(Tensor mask, const Tensor& like) const {
    while (mask.dim() < like.dim()) mask = mask.unsqueeze(0);
    c10::SymDimVector shape(mask.sym_sizes());
    shape[dim_] = like.sym_size(dim_);
    return mask.expand_symint(shape);
  }

  // The first position, in the direction of travel, as a dim of one element or none.
  Tensor opening(const Tensor& x) const {
    return reverse_ ? x.slice(dim_, -1) : x.slice(dim_, 0, 1);
  }

  // What x has at the next position. The last gets 0.
  Tensor following(const Tensor& x) const {
    const Tensor none = at::zeros_like(opening(x));
    return reverse_ ? at::cat({none, x.slice(dim_, 0, -1)}, dim_)
                    : at::cat({x.slice(dim_, 1), none}, dim_);
  }

  // The adjoint as an ordinary scan. Its segments begin one place past where the call's do.
  Keywords backwards(const Tensor& g, const Tensor& of_state, bool exclusive, Wanted wanted) const {
    return keywords(of_state, reset_.defined() ? following(full(reset_, g)) : Tensor(),
                    {.reverse = !reverse_, .exclusive = exclusive, .return_state = wanted.initial});
  }

  // A reset at the first position discards the initial value.
  Tensor unless_reset(const Tensor& of_initial, const Tensor& g) const {
    if (!reset_.defined()) return of_initial;
    return at::where(opening(full(reset_, g)).any(dim_), 0, of_initial);
  }

  // The adjoint has kernels of its own, which have no derivative, and no ends for segments.
  bool fuses(at::TensorList tensors, const Tensor& of_state) const {
    const bool has_ends =
        point_.offsets.defined() && (of_state.defined() || point_.values.initial.defined());
    return !has_ends && are_final(tensors) &&
           are_final({of_state, reset_, point_.offsets, point_.results[0]});
  }

  // For an inclusive scan. Given its results h, this finds the gradient of each gain but the first.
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

// Sums and log-sums, whose gains are 1 at most.
//
// A log-sum is r + log(total), where the total is a recurrence of the weights exp(x - r), and r is
// any constant. The running maximum, rounded down, makes x - r exact and nearly every gain 1. The
// results would not do, as their rounding is as coarse as they are large. A weight or a gain may
// underflow where its product with a large gradient does not, so each is applied as two roots.
class RunningSum : LinearTravel {
 public:
  RunningSum(const Linearisation& call, const Point& point) : LinearTravel(call, point) {
    if (call.is_linear()) return;
    if (call.fold != Fold::kLogcumsumexp) no_derivative(call);
    const Tensor x = elements();
    Tensor first;
    if (const Tensor& initial = point.values.initial; initial.defined()) {
      first = reference(initial.to(x.scalar_type()));
      // It may have more digits than x. Past this, those lost in `first` are beyond all weights.
      constexpr double kFarthest = 40;
      const Tensor gap = initial - first;
      const Tensor counts = gap != -kInfinity;
      initial_weight_ = {weighted((gap.clamp(-kFarthest, kFarthest) * 0.5).exp(), counts), counts};
    }
    const Tensor references = reference(x);
    const auto largest = [&](bool exclusive) {
      Keywords given = keywords(first, reset_, {.reverse = reverse_, .exclusive = exclusive});
      given["indices"] = false;
      return call_op("cummax", "values", {references}, given)[0];
    };
    const Tensor after = largest(false);
    log_gain_ = largest(true).sub_(after);
    gain_ = log_gain_.exp();
    // Only an infinity is clamped.
    weight_ = {(x - after).clamp_max(2).mul_(0.5).exp_(), x != -kInfinity};
    const Tensor& initial_root = initial_weight_.root;
    totals_ = carry(gain_, weight_.root.square(),
                    keywords(weighted(initial_root, initial_root), reset_, call.options));
    totals_[0] = unflat(totals_[0]);
    for (Tensor& total : totals_) total = total.masked_fill(total == 0, 1);
  }

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    auto [g, of_state] = sort(over_totals(Tensors(gradients.begin(), gradients.end())));
    // The gradient of a wider input may not fit the dtype that it was cast to.
    if (call_.cast) g = g.to(at::promoteTypes(g.scalar_type(), call_.dtype));

    const Variables result =
        gain_.defined() ? of_totals(g, of_state, wanted) : composed(g, of_state, wanted);
    return {unflat(weigh(result.input, weight_)), {}, weigh(result.initial, initial_weight_)};
  }

  Tensors tangents(const Variables& tangents) const {
    const Tensor step = this->step(tangents);
    Tensors changes = along(step, tangents.initial);
    if (!gain_.defined()) return changes;
    // A weighted sum of steps may overflow before it is divided. Smaller steps could underflow, so
    // they are only for that case.
    constexpr double kShrunk = 1.0 / static_cast<double>(i64{1} << kHeadroom);
    const Tensor& initial = tangents.initial;
    const Tensors shrunk = along(step * kShrunk, initial.defined() ? initial * kShrunk : initial);
    for (size_t k = 0; k < changes.size(); ++k)
      changes[k] = at::where(changes[k].isfinite(), changes[k], shrunk[k] / kShrunk);
    return changes;
  }

 private:
  // Infinity and NaN get a finite one, so that they spoil no gain.
  static Tensor reference(const Tensor& x) {
    const double largest = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::max()
                                                          : std::numeric_limits<float>::max();
    return x.detach().nan_to_num(-largest).floor_();
  }

  // A weight that has only underflowed is no slope of zero, so it is a term of -inf that stops a
  // NaN.
  struct Weight {
    Tensor root;
    Tensor counts;
  };
  static Tensor weigh(const Tensor& x, const Weight& weight) {
    if (!x.defined() || !weight.root.defined()) return x;
    return stopped_by_zeros(x * weight.root * weight.root, {x, weight.counts});
  }

  // A recurrence, or with no gain a sum.
  static Tensors carry(const Tensor& gain, const Tensor& x, const Keywords& keywords) {
    const char* const overload = keywords.contains("return_state") ? "state" : "";
    return gain.defined() ? call_op("linear_recurrence", overload, {gain, x}, keywords)
                          : call_op("cumsum", overload, {x}, keywords);
  }

  // The same over twice the positions, each with the root of a gain. If x `comes_first`, the gain
  // at its own position multiplies it.
  Tensors carry_by_roots(const Tensor& x, bool comes_first, Keywords keywords) const {
    if (!gain_.defined()) return carry({}, x, keywords);
    const bool reverse = keywords["reverse"].toBool();
    const auto doubled = [&](const Tensor& early, const Tensor& late) {
      c10::SymDimVector shape(early.sym_sizes());
      shape[dim_] *= 2;
      return at::stack({reverse ? late : early, reverse ? early : late}, dim_ + 1)
          .reshape_symint(shape);
    };
    if (reset_.defined()) {
      const Tensor reset = full(keywords["reset"].toTensor(), x);
      keywords["reset"] = doubled(reset, at::zeros_like(reset));
    }
    if (point_.offsets.defined()) keywords["offsets"] = point_.offsets.to(at::kLong) * 2;
    const Tensor root = (log_gain_ * 0.5).exp_();
    const Tensor none = at::zeros_like(x);
    Tensors scanned = carry(doubled(root, root),
                            comes_first ? doubled(x * root, none) : doubled(none, x), keywords);
    const bool shows_first =
        keywords["include_initial"].toBool() || keywords["exclusive"].toBool() != reverse;
    scanned[0] = scanned[0].slice(dim_, shows_first ? 0 : 1, std::nullopt, 2);
    return scanned;
  }

  Variables composed(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    const bool adds_own = gain_.defined() && !lags_;
    const Tensors scanned =
        carry_by_roots(g, adds_own, backwards(g, of_state, lags_ || adds_own, wanted));
    return {adds_own ? scanned[0] + g : scanned[0],
            {},
            wanted.initial ? unless_reset(scanned[1], g) : Tensor()};
  }

  // One adjoint does for a line whose gains are all normal numbers, or too small for any gradient
  // to restore.
  Variables of_totals(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    if (lags_ || !fuses({g, gain_}, of_state) || !are_readable({g, gain_}) || g.numel() == 0)
      return composed(g, of_state, wanted);
    const Variables quick = adjoint(gain_, g, of_state, {}, wanted);
    const double least = gain_.scalar_type() == at::kDouble ? -708 : -87;
    const Tensor from_middle = norms(log_gain_ - 2 * least, -kInfinity, g);
    const Tensor doubtful =
        doubts(from_middle, from_middle, [&](auto gap, auto) { return !(gap < -least); });
    return doubtful.defined() ? picked(doubtful, composed(g, of_state, wanted), quick) : quick;
  }

  Tensors along(const Tensor& step, const Tensor& of_initial) const {
    Tensors changes =
        carry_by_roots(weigh(step, weight_), false,
                       keywords(weigh(of_initial, initial_weight_), reset_, call_.options));
    changes[0] = unflat(changes[0]);
    return over_totals(changes);
  }

  // The slope of the log, applied to each result's gradient or tangent.
  Tensors over_totals(Tensors changes) const {
    for (size_t k = 0; k < totals_.size(); ++k) {
      if (changes[k].defined()) changes[k] = stopped_by_zeros(changes[k] / totals_[k], changes[k]);
    }
    return changes;
  }

  // A sum has none of these.
  Tensor log_gain_;
  Tensor gain_;
  Weight weight_;
  Weight initial_weight_;
  Tensors totals_;
};

// Recurrences and products: h[t] = gain[t] h[t - 1] + bias[t]. The gradient of a gain is the
// adjoint times the h before it, and either may leave the range where that product does not.
class RunningProduct : LinearTravel {
 public:
  RunningProduct(const Linearisation& call, const Point& point)
      : LinearTravel(call, point),
        multiplies_(call.fold == Fold::kCumprod),
        dtype_(at::toOpMathType(point.results[0].scalar_type())),
        gain_(multiplies_ ? elements() : flat_gain(point.values.gain)),
        initial_(point.values.initial) {
    if (multiplies_ && !initial_.defined()) initial_ = at::ones({}, gain_.options());
    if (call.fold == Fold::kUnboundedRecurrence) {
      shown_exponents_ = at::real(point.results[1].detach());
      if (point.exponents.defined()) bias_exponents_ = at::real(point.exponents);
    }
  }

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    auto [g, of_state] = sort(gradients);
    // A bfloat16 has the range of a float, so the quick path can take it as it is.
    if (g.scalar_type() != at::kBFloat16 || multiplies_ || lags_) g = g.to(dtype_);
    if (multiplies_) wanted = {.input = false, .gain = wanted.input, .initial = wanted.initial};
    const Variables result = !shown_exponents_.defined() && fuses({g, gain_}, of_state)
                                 ? fused(g, of_state, wanted)
                                 : composed(g.to(dtype_), of_state, wanted);
    if (multiplies_) return {unflat(result.gain), {}, result.initial};
    return {unflat(result.input), unflat(result.gain), result.initial};
  }

  Tensors tangents(const Variables& tangents) const {
    Split push = split(step(tangents), bias_exponents_);
    if (multiplies_) push = push * before();
    if (tangents.gain.defined())
      push = push + split(flat_gain(tangents.gain).to(dtype_)) * before();
    const Options options{.reverse = reverse_, .exclusive = lags_, .return_state = has_state_};
    const auto [change, state] =
        unbounded_recurrence(gain_, push, keywords(tangents.initial, reset_, options));
    if (!shown_exponents_.defined()) return with_state(rounded(change), state);
    return {rounded({change.fraction, change.exponent - shown_exponents_}),
            at::zeros_like(point_.results[1]), state};
  }

 private:
  Tensor flat_gain(const Tensor& x) const { return x.dim() == 0 ? x : flat(x); }

  // The h that each gain multiplies. A product starts afresh from 1.
  Split before() const {
    const Keywords given = keywords(initial_, reset_, {.reverse = reverse_, .exclusive = true});
    if (!multiplies_)
      return unbounded_recurrence(gain_, {elements().to(dtype_), bias_exponents_}, given).results;
    const Tensor bias = reset_.defined() ? weighted(gain_, reset_) : at::zeros_like(gain_);
    Split h = unbounded_recurrence(gain_, {bias, {}}, given).results;
    if (reset_.defined()) h.fraction = at::where(reset_, 1, h.fraction);
    return h;
  }

  Variables composed(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    const Split own = split(g, shown_exponents_.defined() ? -shown_exponents_ : Tensor());
    const Tensor gain = gain_.to(dtype_).conj();
    const auto [later, state] = unbounded_recurrence(gain, lags_ ? own : own * split(gain),
                                                     backwards(g, of_state, true, wanted));
    const Split of_h = lags_ ? later : later + own;
    return {
        wanted.input ? rounded({of_h.fraction, plus(of_h.exponent, bias_exponents_)}) : Tensor(),
        wanted.gain ? rounded(of_h * before().conj()) : Tensor(),
        wanted.initial ? unless_reset(state, g) : Tensor()};
  }

  Variables fused(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    if (!lags_) return inclusive(g, of_state, {}, wanted);
    // Each result is the inclusive one of the position before, or the initial value.
    const Tensor heads = this->heads(g);
    const Tensor shows =
        heads.defined() ? heads.logical_not() : at::ones({}, g.options().dtype(at::kBool));
    Variables result = inclusive(following(heads.defined() ? weighted(g, shows) : g), of_state,
                                 following(full(shows, g)), wanted);
    if (wanted.initial) result.initial = result.initial + unless_reset(opening(g).sum(dim_), g);
    return result;
  }

  // `shown` is false where an h reaches no result but the state.
  Variables inclusive(const Tensor& g, const Tensor& of_state, const Tensor& shown,
                      Wanted wanted) const {
    if (!are_readable({g, gain_, point_.results[0]}) || g.numel() == 0)
      return careful(g.to(dtype_), of_state, wanted);
    const Tensor h = wanted.gain ? results_like(g) : Tensor();
    const Variables quick = this->quick(g, of_state, h, wanted);
    const Tensor doubtful = doubtful_lines(h, quick.input, shown);
    return doubtful.defined() ? picked(doubtful, careful(g.to(dtype_), of_state, wanted), quick)
                              : quick;
  }

  Tensor results_like(const Tensor& g) const {
    if (!lags_ && point_.results[0].scalar_type() == g.scalar_type())
      return flat(point_.results[0]);
    return (multiplies_ ? again({gain_}, false) : again({gain_, elements()}, false))[0];
  }

  // Plain arithmetic is right for a line whose h and adjoint are normal numbers throughout. So it
  // is if no gain restores what has underflowed, and no factor is large enough to show its loss.
  Tensor doubtful_lines(const Tensor& h, const Tensor& adjoint, const Tensor& shown) const {
    Tensor largest = norms(adjoint, kInfinity, adjoint);
    if (h.defined()) largest = at::maximum(largest, norms(h, kInfinity, h));
    if (h.defined() && point_.values.initial.defined())
      largest = at::maximum(largest.movedim(dim_, 0), initial_.abs()).movedim(0, dim_);
    const double limit = h.defined() ? 256 : std::numeric_limits<float>::max();
    const Tensor grows =
        doubts(largest,
               norms(at::isIntegralType(gain_.scalar_type(), true) ? gain_.to(dtype_) : gain_,
                     kInfinity, adjoint),
               [&](auto largest, auto gain) { return largest <= limit && gain <= 1; });
    if (!grows.defined()) return {};

    Tensor least = norms(adjoint, -kInfinity, adjoint, shown);
    if (h.defined()) least = at::minimum(least, norms(h, -kInfinity, h));
    return doubts(least.masked_fill(grows.logical_not(), 1), largest,
                  []<class T>(T least, T largest) {
                    return least >= std::numeric_limits<T>::min() && std::isfinite(largest);
                  });
  }

  Variables quick(const Tensor& g, const Tensor& of_state, const Tensor& h, Wanted wanted) const {
    Variables result = adjoint(gain_, g, of_state, h, wanted);
    if (!wanted.gain) return result;
    // The first gain multiplied the initial value, which may be a state with a wider range.
    if (initial_.defined()) {
      const Tensor of_first = opening(result.input).to(at::promoteTypes(dtype_, at::kDouble));
      const Tensor first = (of_first.movedim(dim_, 0) * initial_.conj()).movedim(0, dim_);
      const Tensor unreset = reset_.defined() ? opening(full(reset_, g)).logical_not() : Tensor();
      opening(result.gain).copy_(weighted(first, unreset));
    }
    if (const Tensor heads = multiplies_ ? this->heads(g) : Tensor(); heads.defined())
      at::where_out(result.gain, heads, result.input, result.gain);
    return result;
  }

  Variables careful(const Tensor& g, const Tensor& of_state, Wanted wanted) const {
    const Split h = wanted.gain ? before() : Split();
    const Tensor heads = this->heads(g);
    Keywords given{
        {"dim", dim_}, {"initial", of_state}, {"reverse", !reverse_}, {"exclusive", true}};
    if (wanted.gain) given["weight"] = h.exponent.to(dtype_);
    if (wanted.initial) given["return_state"] = true;
    const Tensors scanned =
        call_op("_unbounded_adjoint", wanted.initial ? "state" : "",
                {heads.defined() ? at::where(heads, 0, gain_) : gain_, g}, given);
    return {wanted.input ? scanned[0] : Tensor(),
            wanted.gain ? slope_times(scanned[1], h.fraction.conj()) : Tensor(),
            wanted.initial ? scanned[2] : Tensor()};
  }

  bool multiplies_;  // whether the elements are the gains, and there is no bias
  at::ScalarType dtype_;
  Tensor gain_;
  Tensor initial_;
  // An unbounded recurrence takes and gives fractions, which have these exponents.
  Tensor bias_exponents_;
  Tensor shown_exponents_;
};

// Each result is a copy of one source: an element, the initial value of its segment, or nothing.
// Those lie along the dim in that order. Gains of 0 and 1 would turn an infinity into NaN.
class RunningExtreme : Travel {
 public:
  RunningExtreme(const Linearisation& call, const Point& point)
      : Travel(call, point),
        length_(flat(point.values.input).sym_size(dim_)),
        segments_(point.offsets.defined() ? point.offsets.sym_size(0) - 1 : c10::SymInt(1)) {}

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
    return with_state(all.gather(dim_, sources(lags_)),
                      has_state_ ? as_end(all.gather(dim_, sources_of_states())) : Tensor());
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
};

bool has_gains(const Linearisation& call) {
  return call.op.typing == Typing::kGated || call.fold == Fold::kCumprod;
}

}  // namespace

Variables scan_gradients(const Linearisation& call, const Point& point, at::TensorList gradients,
                         Wanted wanted) {
  if (call.op.typing == Typing::kInputs)
    return RunningExtreme(call, point).gradients(gradients, wanted);
  if (has_gains(call)) return RunningProduct(call, point).gradients(gradients, wanted);
  return RunningSum(call, point).gradients(gradients, wanted);
}

Tensors scan_tangents(const Linearisation& call, const Point& point, const Variables& tangents) {
  if (call.op.typing == Typing::kInputs) return RunningExtreme(call, point).tangents(tangents);
  if (has_gains(call)) return RunningProduct(call, point).tangents(tangents);
  return RunningSum(call, point).tangents(tangents);
}

}  // namespace lanefold::ops
