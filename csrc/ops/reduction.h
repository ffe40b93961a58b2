// What the derivatives of all reductions share: the dims, the selection and the ends of a call.
#pragma once

#include "cpu/host.h"
#include "ops/doubts.h"
#include "ops/split.h"

namespace lanefold::ops {

// The derivatives of result k, from the slopes that a subclass applies. What belongs to a result is
// held with all the input's dims, as `keepdim` would leave it.
class Reduction {
 public:
  // `gradients` are empty in forward mode.
  Reduction(const Linearisation& call, const Point& point, at::TensorList gradients, size_t k)
      : call_(call), point_(point), k_(k), kept_(point.flags) {
    if (is_merged()) {
      const at::TensorList all = at::TensorList(call.shards.gathered).slice(kSummaries);
      const size_t each = all.size() / (call.op.returns == Returns::kBoth ? 2 : 1);
      summaries_ = all.slice(k * each, each);
    }
    if (call.is_linear()) return;
    const Tensor& input = point.values.input;
    const auto all_are = [&](auto kind) {
      return !gradients.empty() && kind(gradients) && kind(input) && kind(point.results);
    };
    overwrites_ = !input.is_complex() && all_are(are_plain);
    reads_ = all_are(are_readable);
    const bool is_cast = call.cast || call.op.typing == Typing::kFloated;
    x_ = widened(
        as_input(is_cast ? input.to(call.cast.value_or(point.results[0].scalar_type())) : input));
    if (call.options.ignore_nan) kept_ = kept_.defined() ? (x_ == x_).logical_and(kept_) : x_ == x_;
    // With a mask, even an extreme of no elements has a result.
    if (x_.sym_numel().maybe_as_int() == 0) kept_ = x_ == x_;
    // A harmless value stands in for those that are left out.
    if (kept_.defined()) x_ = at::where(kept_, x_, 1);
    if (point.values.initial.defined()) initial_ = as_initial(point.values.initial);
  }
  virtual ~Reduction() = default;

  Variables gradients(const Tensor& gradient, Wanted wanted) const {
    const bool copies = call_.is_linear() && call_.op.normaliser == Normaliser::kNone;
    const Tensor g = with_dims(copies ? gradient : widened(gradient));
    Variables result;
    if (wanted.input) result.input = as_gradient(input_gradient(g));
    if (wanted.initial)
      result.initial = times_initial_slope(g.conj()).conj().reshape_symint(gradient.sym_sizes());
    return result;
  }

  Tensor tangent(const Variables& tangents) const {
    return as_result(change(as_step(tangents.input), tangents.initial));
  }

  // See `summary_of`. A mean or a variance needs the count, unless that is the length.
  virtual Tensors summary() const {
    const bool skips = point_.flags.defined() || call_.options.ignore_nan;
    return skips && call_.op.normaliser != Normaliser::kNone
               ? Tensors{kept_count(point_.values.input.device())}
               : Tensors();
  }

 protected:
  virtual Tensor input_gradient(const Tensor& g) const = 0;
  // Either step may be undefined. That of the initial value is as it was given.
  virtual Tensor change(const Tensor& step, const Tensor& of_initial) const = 0;
  virtual Tensor times_initial_slope(const Tensor& change) const = 0;

  bool selects() const { return kept_.defined() || point_.offsets.defined(); }
  Tensor as_input(const Tensor& x) const { return call_.scalar ? x.unsqueeze(0) : x; }
  Tensor y(size_t k) const { return widened(with_dims(point_.results[k])); }

  Tensor as_result(const Tensor& x) const {
    return x.reshape_symint(point_.results[k_].sym_sizes());
  }

  Tensor as_gradient(const Tensor& x) const {
    const Tensor gradient = masked_product(x, kept_).expand_symint(call_.sizes);
    return call_.scalar ? gradient.squeeze(0) : gradient;
  }

  Tensor as_step(const Tensor& x) const {
    const at::ScalarType dtype = at::promoteTypes(call_.dtype, call_.cast.value_or(call_.dtype));
    return x.defined() ? as_input(x.to(at::toOpMathType(dtype))) : x;
  }

  Tensor as_initial(const Tensor& x) const {
    const Tensor& result = point_.results[0];
    const bool rounds = call_.op.typing == Typing::kInputs;
    return with_dims(widened(x.to(rounds ? result : widened(result))).expand_as(result));
  }

  Tensor with_dims(Tensor y) const {
    if (call_.scalar || call_.keepdim || point_.offsets.defined()) return as_input(y);
    for (const int64_t dim : call_.dims) y = y.unsqueeze(dim);
    return y;
  }

  // From each result to its elements.
  Tensor spread(const Tensor& y) const {
    if (!point_.offsets.defined()) return y;
    const Tensor ends = point_.offsets.slice(0, 1).to(at::kLong).contiguous();
    const Tensor segment =
        at::searchsorted(ends, positions(call_, y.device()).view(-1), false, /*right=*/true);
    return y.index_select(call_.dims[0], segment);
  }
  Split spread(const Split& y) const {
    return y.map([&](const Tensor& part) { return spread(part); });
  }

  Tensors reduce_all(const char* op, const Tensor& x, Keywords keywords) const {
    keywords.insert({{"dim", at::IntArrayRef(call_.dims)},
                     {"keepdim", true},
                     {"where", kept_},
                     {"offsets", point_.offsets}});
    return call_op(op, "", {x}, keywords);
  }
  Tensor reduce(const char* op, const Tensor& x, Keywords keywords = {}) const {
    return reduce_all(op, x, std::move(keywords))[0];
  }

  // Whether the results are those of all the shards, of which the input is one.
  bool is_merged() const { return !call_.shards.gathered.empty(); }
  static Tensor over_shards(const char* op, const Tensor& stacked) {
    return call_op(op, "", {stacked}, {{"dim", at::IntArrayRef{0}}})[0];
  }

  Tensor count(const Tensor& like) const {
    const at::TensorOptions options =
        like.options().dtype(at::toRealValueType(at::toOpMathType(like.scalar_type())));
    if (is_merged())
      return over_shards("sum",
                         summaries_.empty() ? call_.shards.gathered[kLengths] : summaries_[0])
          .to(options);
    return selects() ? kept_count(like.device()).to(options)
                     : at::scalar_tensor(call_.length(), options);
  }

  // x times a real number. A complex product would turn the other part of an infinity into NaN.
  static Tensor scaled(const Tensor& x, const Tensor& scale) {
    return x.is_complex() ? at::complex(at::real(x) * scale, at::imag(x) * scale) : x * scale;
  }

  // sgn(x), conjugated: the slope of |x|.
  Tensor directions() const {
    return (has_sound_sizes() ? x_ : scaled(x_, rescaling(x_.detach().abs()))).sgn().conj();
  }

  // Magnitudes, times a power of two that each result's elements share. The summary of a shard
  // has their extreme first, and that power last if the elements are complex.
  struct Sizes {
    Tensor elements;
    Tensor extreme;    // the largest for a positive order, and else the least
    Tensor of_shards;  // the extreme of each
    Tensor scale;
  };

  Sizes relative_sizes() const {
    Sizes sizes;
    if (is_merged()) {
      sizes.of_shards = summaries_[0];
      if (x_.is_complex()) {
        sizes.scale = over_shards("amin", summaries_.back());
        sizes.of_shards = sizes.of_shards * (sizes.scale / summaries_.back());
      }
    } else if (call_.is_shard ? x_.is_complex() : !has_sound_sizes()) {
      sizes.scale = rescaling(reduce("vector_norm", x_.detach(), {{"ord", kInfinity}}));
    }
    sizes.elements = (sizes.scale.defined() ? scaled(x_, spread(sizes.scale)) : x_).abs();
    const char* const op = call_.order > 0 ? "amax" : "amin";
    sizes.extreme =
        is_merged() ? over_shards(op, sizes.of_shards) : reduce(op, sizes.elements.detach());
    return sizes;
  }

  // The summary of a shard that counts as much as `count` elements of its extreme size do.
  static Tensors summary_by(const Sizes& sizes, const Tensor& count) {
    Tensors summary{sizes.extreme, count};
    if (sizes.scale.defined()) summary.push_back(sizes.scale);
    return summary;
  }

  // Each new tensor of the input's size costs more in page faults than a pass over it does. Where
  // nothing is traced, there is one, and these three overwrite it.
  Tensor fresh(const Tensor& like) const {
    Tensor x = at::empty_like(as_input(point_.values.input), like.options());
    if (x.is_cpu()) cpu::prefer_huge_pages(x.mutable_data_ptr(), static_cast<int64_t>(x.nbytes()));
    return x;
  }

  Tensor difference(const Tensor& x, const Tensor& y) const {
    if (!overwrites_ || x.scalar_type() != y.scalar_type()) return x - y;
    if (!is_buffer(x)) buffer_ = fresh(x);
    return at::sub_out(buffer_, x, y);
  }

  Tensor product(const Tensor& g, const Tensor& factor) const {
    if (!overwrites_ || !factor.defined() || g.is_complex()) return masked_product(g, factor);
    const bool selects = factor.scalar_type() == at::kBool;
    if (!selects && factor.scalar_type() != g.scalar_type()) return masked_product(g, factor);
    Tensor result = is_buffer(factor) ? std::move(buffer_) : fresh(g);
    return selects ? at::where_out(result, factor, g, g.new_zeros({}))
                   : at::mul_out(result, factor, g);
  }

  const Linearisation& call_;
  const Point& point_;
  size_t k_;
  Tensor kept_;
  Tensor x_;
  Tensor initial_;
  at::TensorList summaries_;  // of every shard, stacked
  bool overwrites_ = false;
  bool reads_ = false;  // whether values can be looked at

 private:
  Tensor kept_count(at::Device device) const {
    const Tensor one = at::ones({}, at::TensorOptions(at::kBool).device(device));
    return reduce("sum", one.expand_symint(call_.sizes));
  }

  // The magnitude of a finite complex number may overflow, or be rounded to a subnormal one.
  bool has_sound_sizes() const {
    if (!x_.is_complex()) return true;
    return has_values(x_) &&
           holds_throughout(at::view_as_real(x_.detach().resolve_conj()), [](auto part) {
             return part == 0 || (std::isnormal(part) && std::isfinite(2 * part));
           });
  }

  // A power of two that brings such a magnitude into range, or 1.
  static Tensor rescaling(const Tensor& size) {
    const double least = size.scalar_type() == at::kDouble ? std::numeric_limits<double>::min()
                                                           : std::numeric_limits<float>::min();
    return at::ones_like(size)
        .masked_fill(size == kInfinity, 0.5)
        .masked_fill(size < least, 0x1p64);
  }

  bool is_buffer(const Tensor& x) const { return x.defined() && x.is_same(buffer_); }

  mutable Tensor buffer_;  // what `difference` last wrote
};

}  // namespace lanefold::ops
