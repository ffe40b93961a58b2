// One thread's passage over groups of lines: it cuts them into blocks, stages the operands that
// need it, and calls the loops.
#pragma once

#include "cpu/partition.h"
#include "cpu/staging.h"

namespace lanefold::cpu {

class Walker {
 public:
  explicit Walker(const Partition& partition);

  // Sets the states to the seeds of a segment, or to the identity.
  void start(const Group& group, i64 segment, void* states);
  // These take the group's positions in [begin, end). See `Kernels` for the states.
  void fold(const Group& group, i64 begin, i64 end, void* states);
  void scan(const Group& group, i64 begin, i64 end, void* states, const void* carries);
  void finish(const Group& group, i64 segment, const void* states);

 private:
  // Takes as many positions as make one block, and returns how many that is.
  i64 read(const Group& group, i64 begin, i64 end);
  // Where the `count` positions from `begin` start in memory.
  i64 place_of(i64 begin, i64 count) const;
  Plane input(Operand operand, const Group& group, i64 place, i64 count);
  Plane gather(Operand operand, const Group& group, i64 place, i64 count);
  Plane convert(Operand operand, Plane plane, i64 rows, i64 width);
  Plane heads(i64 place, i64 count);

  Plane output(Operand operand, Window target);
  // Takes a result from where the loop left it to its tensor.
  void deliver(Operand operand, Plane plane, Window target, i64 rows, i64 width);

  Window window(Operand operand, const Group& group, i64 place) const;
  Window end_window(Operand operand, const Group& group, i64 segment) const;
  // For the loops that seed and finish states.
  void shape_ends(const Group& group);

  const Partition& partition_;
  const plan::Problem& problem_;
  const Kernels& kernels_;
  Block block_;
  // Seeds and states are staged while no input is.
  std::array<Buffer, kSeed> buffer_;
  Buffer spare_;
};

}  // namespace lanefold::cpu
