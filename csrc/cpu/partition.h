// How a problem is cut for the CPU: lines into groups, and the axis into chunks.
//
// Chunks and tiles decide the bits, so they follow from the length and the inner size alone.
// Groups and `split` decide only who does the work, so they may follow the batch and the threads.
#pragma once

#include "cpu/kernels.h"

namespace lanefold::cpu {

// The states of one group of lines.
struct GroupStates {
  static constexpr i64 kBytes = 48 << 10;
  alignas(64) std::byte bytes[kBytes];
};

struct Group {
  plan::PerOperand<i64> offset;  // where the group's first line begins
  i64 layers;
  i64 lines;  // in each layer
  i64 states;
};

// How the loops store the problem's opaque states.
plan::StateLayout state_layout(const plan::Problem& problem);

class Partition {
 public:
  explicit Partition(const plan::Problem& problem);

  Group group(i64 index) const;

  const plan::Problem& problem;
  // Whether each segment is folded alone, as it has an initial value or a result. Otherwise offsets
  // become flags, a tile at a time.
  bool by_segment;
  // Whether the axis's innermost dim is so short that a tile gathers several stretches of it.
  bool gathered;
  const Kernels& kernels;
  bool columns;             // whether the loops see columns, which may be transposed short rows
  plan::Dim across;         // the kept dim that a group's lines lie along
  plan::Dim layers{1, {}};  // a second kept dim that a group of few columns may span
  plan::Dims outer;         // the other kept dims
  Layout layout;

  plan::PerOperand<bool> staged{};
  bool buffered = false;  // whether any operand that follows the axis is staged

  i64 length;
  i64 tile_length;  // the most positions in a tile
  i64 chunk;
  i64 chunks;

  i64 group_lines;
  i64 groups;
  int threads;
  // Whether threads share the chunks of a group.
  bool split;

  bool one_state_per_line() const { return ordered_ && !columns; }

  // Whether the whole axis is one chunk of a longer scan that must not step down. Its opaque
  // initial state is then the carry of the chunks before, so its last result is exactly the next
  // call's carry.
  bool is_one_chunk_of_many() const { return problem.opaque != 0 && (kernels.laws & kMonotone); }

  // Whether a row that fits one tile is scanned with no state in memory.
  bool rows_stand_alone() const {
    return problem.is_scan() && !columns && problem.axis.rank() == 1 && problem.ahead == 0 &&
           !problem.has(kInitial) && !problem.has(kFinal);
  }

 private:
  void choose_across();
  void choose_staging();
  void choose_groups();
  void choose_layers();

  bool ordered_ = problem.is_ordered();
  i64 groups_across_;
  i64 group_layers_ = 1;
  i64 groups_of_layers_ = 1;
};

}  // namespace lanefold::cpu
