// A call, reduced to what a back end needs: which dims are folded, which are kept, and strides.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "kernels/arguments.h"
#include "plan/types.h"

namespace lanefold::plan {

template <class T>
using PerOperand = std::array<T, kOperands>;

inline constexpr PerOperand<Operand> kAllOperands = [] {
  PerOperand<Operand> all{};
  for (int k = 0; k < kOperands; ++k) all[k] = static_cast<Operand>(k);
  return all;
}();

inline constexpr int kMostInputs = 1 + kMoreResults - kMoreInputs;
inline constexpr int kMostResults = 2 + kOperands - kMoreResults;

constexpr Operand input_operand(int k) {
  return k == 0 ? kInput : static_cast<Operand>(kMoreInputs + k - 1);
}
constexpr Operand result_operand(int k) {
  return static_cast<Operand>(k < 2 ? kFirst + k : kMoreResults + k - 2);
}
constexpr bool is_input(Operand operand) {
  return operand == kInput || (operand >= kMoreInputs && operand < kMoreResults);
}
constexpr bool is_result(Operand operand) {
  return (operand >= kFirst && operand <= kFinal) || operand >= kMoreResults;
}

struct Program;

// The operands that a kernel has parameters for. Only a user's program has all of them.
constexpr std::span<const Operand> operands_of(const Program* program, int inputs) {
  return std::span(kAllOperands).first(program == nullptr ? kMoreInputs + inputs - 1 : kOperands);
}

// What planners need to know of a monoid as the GPUs instantiate it.
struct MonoidInfo {
  int laws;
  int traits;
  int inputs;  // the tensors that a built-in monoid takes
  int scalar_bytes;
  int value_bytes;
  int index_bytes;
  int state_bytes;  // an upper bound

  // Whether a `combine` takes far more than a few instructions.
  bool is_heavy() const { return state_bytes > 8; }
};
MonoidInfo describe(Fold fold, Dtype element, const Program* program = nullptr,
                    bool wide_index = false, bool masked = false, bool segmented = false);

// How a back end stores an opaque state.
struct StateLayout {
  Dtype word;  // the monoid's scalar type, if that is floating
  int words;
};

struct Dim {
  i64 size;
  PerOperand<i64> stride;  // in elements; 0 for an operand that is absent or lacks the dim
};

// Dims from the outermost to the innermost. Those of size 1 are left out, so any tensor fits.
class Dims {
 public:
  Dims() {}  // NOLINT(modernize-use-equals-default): `= default` would let `Dims{}` zero them all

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
  // The offset of the element with this row-major index in one operand, or in every operand.
  i64 offset(i64 index, Operand operand) const;
  void add_offsets(i64 index, std::span<i64> offsets) const;

 private:
  Dim dims_[64];
  int rank_ = 0;
};

// A line is the elements that fold together: one index of `kept`, and every position of `axis`.
struct Problem {
  // Without a constructor, initialising a Problem would zero all the unused room for dims.
  Problem(Fold fold, Dtype element) : fold(fold), element(element) {}

  Fold fold;
  Dtype element;  // what each input element is cast to before it is folded
  PerOperand<Dtype> dtype{};
  PerOperand<std::byte*> data{};     // null for an operand that is absent
  PerOperand<const void*> tensor{};  // see `gpu::Buffer`; null for a number in host memory
  double parameter = 1;              // see `Finish`
  bool variant = false;
  bool counts = false;
  bool reverse = false;  // strides are not negated for it
  bool exclusive = false;
  bool ignores_nan = false;
  // The number of segments that offsets give. Initial and final values, and a reduction's results,
  // then have one element for each segment, `segment_stride` apart.
  i64 segments = 0;
  PerOperand<i64> segment_stride{};

  // With a user's program, an element is a function of several inputs, and of the bits of some
  // numbers. Several inputs with no such program take the built-in `Zip`, and an absent one is
  // zero.
  const Program* program = nullptr;
  std::span<const i64> numbers{};
  int inputs = 1;
  int results = 2;        // an upper bound, as a result may be absent
  Operand lead = kInput;  // the input whose layout is followed
  u32 ahead = 0;          // a bit for each operand that is read one position ahead; see `Port`

  Dims kept{};
  Dims axis{};
  // Whether neighbours in memory belong to different lines (columns) or to the same one (rows).
  bool columns = false;

  // An opaque state is a monoid's `State` as this back end lays it out, in `state_words` elements
  // of its operand's dtype. This mask has a bit for each operand that holds such states:
  //
  //   kFinal     receives the total of each line;
  //   kInput     has `segments` states for each line, which are merged in place of any elements;
  //   kInitial   has `segments` states for each line, which come before a scan's elements.
  u32 opaque = 0;
  int state_words = 0;
  // Whether the monoid is `Masked` or `Segmented` even if `kFlags` is absent. Calls that share
  // opaque states must wrap their monoids alike.
  bool wrapped = false;

  // Adds the tensors' next dim, which must not be empty.
  void add_dim(const Dim& dim, bool folded);
  // After the last dim: drops those of size 1, sorts and merges the dims, leaves at least one of
  // each kind, and chooses the layout.
  void simplify();

  std::span<const Operand> operands() const { return operands_of(program, inputs); }
  MonoidInfo monoid() const { return describe(fold, element, program); }
  bool has(Operand operand) const { return data[operand] != nullptr; }
  bool is_number(Operand operand) const { return has(operand) && tensor[operand] == nullptr; }
  bool is_ahead(Operand operand) const { return (ahead >> operand & 1) != 0; }
  bool zips() const { return program == nullptr && inputs > 1; }
  bool is_scan() const { return job_of(fold) == Job::kScan; }
  // Whether an operand is cast to `element`. A program casts the result of its map instead.
  bool casts(Operand operand) const { return operand == kInput && program == nullptr; }
  // Whether the problem needs a scan's loops: it is a scan, or a reduction that does not commute.
  bool is_ordered() const;
  bool is_opaque(Operand operand) const { return (opaque >> operand & 1) != 0; }
  bool merges() const { return is_opaque(kInput); }
  // Whether an operand has several words for each line: an opaque state, or a user's fields.
  bool is_packed(Operand operand) const {
    return is_opaque(operand) || (is_own(fold) && (operand == kInitial || operand == kFinal));
  }
  // Whether an operand has an element for each position, and not for each line or segment.
  bool follows_axis(Operand operand) const {
    if (merges()) return false;
    return is_result(operand) ? is_scan() && operand != kFinal
                              : operand != kInitial && operand != kOffsets;
  }
  // Whether it is a built-in fold of integers, for which every grouping gives the same bits.
  bool folds_integers() const { return program == nullptr && !is_floating(element); }
  bool is_masked() const { return !is_scan() && (has(kFlags) || wrapped || ignores_nan || counts); }
  bool is_segmented() const { return has(kOffsets) || (is_scan() && (has(kFlags) || wrapped)); }
  // These two need offsets in host memory. The second finds the first offset >= `position`.
  i64 offset(i64 segment) const {
    return dtype[kOffsets] == Dtype::kInt ? reinterpret_cast<const i32*>(data[kOffsets])[segment]
                                          : reinterpret_cast<const i64*>(data[kOffsets])[segment];
  }
  i64 first_offset_from(i64 position) const;

  i64 lines() const { return kept.count(); }
  i64 length() const { return axis.count(); }
  i64 inner() const { return columns ? kept.back().size : 1; }
  // The bytes from an operand's first element to the end of its last.
  i64 extent(Operand operand) const;
};

}  // namespace lanefold::plan
