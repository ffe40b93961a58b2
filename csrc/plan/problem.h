// A call, reduced to what a back end needs: which dims are folded, which are kept, and strides.
#pragma once

#include <array>
#include <cstddef>

#include "kernels/arguments.h"
#include "plan/types.h"

namespace lanefold::plan {

template <class T>
using PerOperand = std::array<T, kOperands>;

struct Dim {
  i64 size;
  PerOperand<i64> stride;  // in elements; 0 for an operand that is absent or lacks the dim
};

// Dims from the outermost to the innermost. Those of size 1 are left out, so any tensor fits.
class Dims {
 public:
  Dims() {}  // NOLINT(modernize-use-equals-default): `= default` would let `Dims{}` zero 2 KiB

  void push_back(const Dim& dim) { dims_[rank_++] = dim; }
  void truncate(int rank) { rank_ = rank; }

  int rank() const { return rank_; }
  Dim* begin() { return dims_; }
  Dim* end() { return dims_ + rank_; }
  const Dim* begin() const { return dims_; }
  const Dim* end() const { return dims_ + rank_; }
  const Dim& operator[](int d) const { return dims_[d]; }
  const Dim& back() const { return dims_[rank_ - 1]; }

  // The product of the sizes.
  i64 count() const;
  // Where the element with this row-major index lies in each operand.
  PerOperand<i64> offsets(i64 index) const;

 private:
  Dim dims_[64];
  int rank_ = 0;
};

// A line is the elements that fold together: one index of `kept`, and every position of `axis`.
struct Problem {
  Fold fold;
  Dtype element;  // what each input element is cast to before it is folded
  PerOperand<Dtype> dtype{};
  PerOperand<std::byte*> data{};     // null for a result that is not wanted
  PerOperand<const void*> tensor{};  // see `gpu::Buffer`
  double parameter = 1;              // see `Finish`
  bool root = false;

  Dims kept{};
  Dims axis{};
  // Whether neighbours in memory belong to different lines (columns) or to the same one (rows).
  bool columns = false;

  // Adds the tensors' next dim, which must not be empty.
  void add_dim(const Dim& dim, bool folded);
  // After the last dim: drops those of size 1, sorts and merges the dims, leaves at least one of
  // each kind, and chooses the layout.
  void simplify();

  i64 lines() const { return kept.count(); }
  i64 length() const { return axis.count(); }
  i64 inner() const { return columns ? kept.back().size : 1; }
  // The bytes from an operand's first element to the end of its last.
  i64 extent(Operand operand) const;
};

// What planners need to know of a monoid as the GPUs instantiate it.
struct MonoidInfo {
  int laws;
  int scalar_bytes;
  int value_bytes;
  int index_bytes;
  int state_bytes;
};
MonoidInfo describe(Fold fold, Dtype element, bool wide_index = false);

}  // namespace lanefold::plan
