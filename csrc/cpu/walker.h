// One thread's walk over groups of lines: it cuts them into tiles, stages the operands that need
// it, and calls the loops.
#pragma once

#include "cpu/partition.h"
#include "cpu/workspace.h"

namespace lanefold::cpu {

class Walker {
 public:
  explicit Walker(const Partition& partition);

  // Sets the states to the initial values of a segment, or to the identity.
  void initialise(const Group& group, i64 segment, void* states);
  // These take the group's positions in [begin, end). See `Kernels` for the states.
  void fold(const Group& group, i64 begin, i64 end, void* states);
  void scan(const Group& group, i64 begin, i64 end, void* states, const void* carries);
  void finish(const Group& group, i64 segment, void* states);
  // Appends the opaque states that an operand has for each line. This overwrites `running`.
  void append_opaque(Operand operand, const Group& group, void* states);

  // Room for the caller's states. Of the methods above, only `append_opaque` uses it unasked.
  GroupStates& total() { return workspace_->total; }
  GroupStates& running() { return workspace_->running; }

 private:
  // Calls `visit(operand)` for each result that is present, except `kFinal`.
  template <class Visitor>
  void for_each_result(Visitor visit) const {
    for (int k = 0; k < problem_.results; ++k) {
      if (problem_.has(plan::result_operand(k))) visit(plan::result_operand(k));
    }
  }

  // Sets up `tile_` for as many positions from `begin` as fit, and returns their number.
  i64 read(const Group& group, i64 begin, i64 end);
  // Where the `count` positions from `begin` start in memory.
  i64 place_of(i64 begin, i64 count) const;
  Plane input(Operand operand, const Group& group, i64 place, i64 count);
  Plane gather(Operand operand, const Group& group, i64 place, i64 count);
  Plane convert(Operand operand, Plane plane, i64 rows, i64 width);
  Plane heads(i64 place, i64 count);

  Plane output(Operand operand, Window target);
  // Copies a staged result from its buffer to its tensor, and casts it if need be.
  void deliver(Operand operand, Plane plane, Window target, i64 rows, i64 width);

  std::byte* buffer(Operand operand) { return workspace_->staged[operand].bytes; }
  std::byte* spare_buffer() { return workspace_->spare.bytes; }
  Window window(Operand operand, const Group& group, i64 place) const;
  Window end_window(Operand operand, const Group& group, i64 segment) const;
  // Copies between the group's states and one opaque state of each of its lines.
  void copy_opaque(Operand operand, const Group& group, i64 number, std::byte* states);
  // These set up `tile_` for the loops that initialise and finish states.
  void shape_ends(const Group& group);
  Plane end_plane(Operand operand, Window window);

  const Partition& partition_;
  const plan::Problem& problem_;
  const Kernels& kernels_;
  Tile tile_;
  WorkspaceLoan workspace_;
};

}  // namespace lanefold::cpu
