// The operators from which Python builds the derivatives of users' functions. They are composites,
// so torch can differentiate, batch and trace them.
#include <torch/library.h>

#include "ops/nodes.h"
#include "ops/travel.h"

namespace lanefold::ops {
namespace {

using OptionalTensor = const std::optional<Tensor>&;

// The product is 0 if either factor is, even when the other is infinite or NaN.
Tensor careful_product(const Tensor& a, const Tensor& b) {
  const Tensor product = a * b;
  const Tensor lost = product.isnan() & ~a.logical_and(b);
  if (!at::GradMode::is_enabled()) return at::where(lost, 0, product);
  // The gradient of `product` would multiply by the factor that is not finite.
  return at::where(lost, 0, a) * at::where(lost, 0, b);
}

// Unlike matmul, this keeps its precision under autocast and TF32.
Tensor matrix_product(const Tensor& a, const Tensor& b, bool careful) {
  const Tensor rows = a.unsqueeze(-1);
  const Tensor terms = careful ? careful_product(rows, b.unsqueeze(-3)) : rows * b.unsqueeze(-3);
  return call_op("sum", "", {terms, at::IntArrayRef(-2)}, {})[0];
}

// The inclusive scan along dim 0 of h = gain h + bias, which starts afresh at each head. It scans
// the pairs of neighbours, then fills in the even positions, so its work is linear.
// NOLINTNEXTLINE(misc-no-recursion): each level halves the length
Tensor scan_by_halves(const Tensor& gain, const Tensor& bias, const Tensor& head, bool careful) {
  const int64_t length = bias.sym_size(0).guard_int(__FILE__, __LINE__);
  if (length < 2) return bias;
  const auto left = [&](const Tensor& x) { return x.slice(0, 0, length - 1, 2); };
  const auto from = [&](const Tensor& x, int64_t start) { return x.slice(0, start, length, 2); };
  const auto advance = [&](int64_t start, const Tensor& h) {
    const Tensor term = from(bias, start);
    return at::where(from(head, start), term, matrix_product(from(gain, start), h, careful) + term);
  };
  const Tensor odd = scan_by_halves(matrix_product(from(gain, 1), left(gain), careful),
                                    advance(1, left(bias)), left(head) | from(head, 1), careful);
  const Tensor even = at::cat({bias.slice(0, 0, 1), advance(2, odd.slice(0, 0, (length - 1) / 2))});
  return at::cat(
      {at::stack({even.slice(0, 0, length / 2), odd}, 1).flatten(0, 1), even.slice(0, length / 2)});
}

// The exclusive results and the state of `linear_recurrence`, for gains that are matrices with more
// entries than a kernel has inputs. The last two dims hold a matrix or a column.
std::tuple<Tensor, Tensor> matrix_recurrence(const Tensor& gain, const Tensor& bias,
                                             const Tensor& initial, int64_t dim, bool reverse,
                                             OptionalTensor reset, OptionalTensor offsets,
                                             bool careful) {
  const auto turned = [&](const Tensor& x) { return reverse ? x.flip(0) : x; };
  const auto lined = [&](const Tensor& x) { return turned(x.movedim(dim, 0)); };
  const c10::SymInt length = bias.sym_size(dim);
  const at::TensorOptions longs = bias.options().dtype(at::kLong);
  Tensor borders = offsets ? offsets->to(at::kLong) : at::arange(2, longs) * length;
  if (reverse) borders = length - borders.flip(0);

  // Each segment's initial value gets a position of its own, ahead of the segment.
  const Tensor segments = at::arange(borders.sym_size(0) - 1, longs);
  Tensor places = at::arange(length, longs);
  places = places + at::searchsorted(borders, places, /*out_int32=*/false, /*right=*/true);
  const auto placed = [&](const Tensor& x, int filler) {
    c10::SymDimVector shape(x.sym_sizes());
    shape[0] += segments.sym_size(0);
    return x.new_full_symint(shape, filler).index_copy(0, places, x);
  };
  const Tensor biases = placed(lined(bias), 0)
                            .index_copy(0, borders.slice(0, 0, -1) + segments,
                                        lined(offsets ? initial : initial.unsqueeze(dim)));
  const Tensor heads = lined(reset ? reset->unsqueeze(-1).unsqueeze(-1).expand_as(bias)
                                   : at::zeros_like(bias, at::kBool));
  const Tensor h = scan_by_halves(placed(lined(gain), 0), biases, placed(heads, 1), careful);
  const Tensor last = turned(h.index_select(0, borders.slice(0, 1) + segments));
  return {turned(at::where(heads, 0, h.index_select(0, places - 1))).movedim(0, dim),
          offsets ? last.movedim(0, dim) : last.squeeze(0)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lanefold, library) {
  const auto define = [&](const char* name, auto function) {
    library.def(name, function);
    library.impl(name, c10::DispatchKey::FuncTorchBatchedDecomposition, function);
  };
  define("_conformed", [](const Tensor& g, const Tensor& x) { return conformed(g, Form(x)); });
  define("_careful_product", careful_product);
  define("_matrix_recurrence", matrix_recurrence);
  define("_split_off_state", [](const Tensor& g, int64_t dim, bool reverse) {
    return Route(dim, reverse, {}).split_off_state(g);
  });
  define("_adjoint_reset", [](const Tensor& reset, int64_t dim, bool reverse) {
    return Route(dim, reverse, reset).adjoint_reset(reset);
  });
  define("_unless_reset", [](const Tensor& g, const Tensor& reset, int64_t dim, bool reverse) {
    return Route(dim, reverse, reset).unless_reset(g, reset);
  });
}

}  // namespace lanefold::ops
