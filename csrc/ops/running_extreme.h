// The derivatives of cummax and cummin.
#pragma once

#include "ops/devices.h"
#include "ops/travel.h"

namespace lanefold::ops {

// Each result is a copy of one source: an element, the initial value of its segment, or nothing.
// Those lie along the dim in that order. Gains of 0 and 1 would turn an infinity into NaN.
class RunningExtreme : Travel {
 public:
  RunningExtreme(const Linearisation& call, const Point& point)
      : Travel(call, point),
        length_(call.length()),
        segments_(point.offsets.defined() ? point.offsets.sym_size(0) - 1 : c10::SymInt(1)) {}

  Variables gradients(at::TensorList gradients, Wanted wanted) const {
    const Tensor sources = this->sources(lags_);
    // The state's gradient may undo an overflow of the others' sum, so it is guarded with them.
    const Tensor total = despite_overflow(length_, gradients, [&](at::TensorList gradients) {
      const auto [g, of_state] = sort(gradients);
      return Tensors{at_sources(widened(g), of_state, sources)};
    })[0];
    return {unflat(total.narrow_symint(dim_, 0, length_)),
            {},
            wanted.initial ? as_end(total.narrow_symint(dim_, length_, segments_)) : Tensor()};
  }

  Tensors tangents(const Variables& tangents) const {
    const Tensor x = flat(point_.values.input);
    Tensor initials = zeros(x, segments_);
    if (tangents.initial.defined()) initials = with_dim(as_end(initials) + tangents.initial.to(x));
    const Tensor all = at::cat({tangents.input.defined() ? flat(tangents.input) : zeros(x, length_),
                                initials, zeros(x, 1)},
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

  // The sum of the gradients of each source's copies.
  Tensor at_sources(Tensor g, const Tensor& of_state, Tensor sources) const {
    const bool all_elements = !lags_ && !point_.values.initial.defined() && !of_state.defined();
    // A scatter adds with no spare digits, and on a GPU in no fixed order. So but for the CPU's
    // short lines, each source gets one term, and zeros.
    constexpr int64_t kShortLine = 256;
    if (!runs_on_host(g.device()) || length_.maybe_as_int().value_or(kShortLine) >= kShortLine) {
      const Tensor first = total_repeats(g, sources);
      if (all_elements) return g;
      sources = at::where(first, sources, places());
    }
    const auto add = [&](const Tensor& total, const Tensor& to, const Tensor& x) {
      return are_final({total, to, x}) ? total.scatter_add_(dim_, to, x)
                                       : total.scatter_add(dim_, to, x);
    };
    const Tensor total =
        add(zeros(g, all_elements ? length_ : length_ + segments_ + 1), sources, g);
    return of_state.defined()
               ? add(total, sources_of_states(), with_dim(of_state.to(g.scalar_type())))
               : total;
  }

  // Moves the sum of g over a source's adjacent repeats to the first of them, and returns a mask of
  // those places.
  Tensor total_repeats(Tensor& g, const Tensor& sources) const {
    const Tensor changes = sources.slice(dim_, 1) != sources.slice(dim_, 0, -1);
    const Tensor edge = at::ones_like(sources.slice(dim_, 0, 1), changes.options());
    Tensor first = at::cat({edge, changes}, dim_);
    Tensor last = at::cat({changes, edge}, dim_);
    if (reverse_) std::swap(first, last);
    g = masked_product(
        call_op("cumsum", "", {g, dim_}, {{"reset", last}, {"reverse", !reverse_}})[0], first);
    return first;
  }

  c10::SymInt length_;
  c10::SymInt segments_;
};

}  // namespace lanefold::ops
