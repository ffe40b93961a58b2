// One thread's passage over groups of lines: it cuts them into blocks, stages the operands that
// need it, and calls the loops.
#pragma once

#include "cpu/partition.h"
#include "cpu/staging.h"

namespace lanefold::cpu {

class Walker {
 public:
  explicit Walker(const Partition& partition);

  // These take the group's positions in [begin, end). See `Kernels` for the states.
  void fold(const Group& group, i64 begin, i64 end, void* states);
  void scan(const Group& group, i64 begin, i64 end, void* states, const void* carries);
  void finish(const Group& group, const void* states);

 private:
  // Takes as many positions as make one block, and returns how many that is.
  i64 read(Block& block, const Group& group, i64 begin, i64 end);
  Plane stage_input(const Block& block, const Group& group, i64 count);
  // Runs `write`, a loop that fills the block's results, so that they end up in `targets`.
  template <class Write>
  void deliver(Block& block, const plan::PerOperand<Window>& targets, Write write);
  Window window(Operand operand, const Group& group, i64 position) const;

  const Partition& partition_;
  const plan::Problem& problem_;
  const Kernels& kernels_;
  plan::PerOperand<Buffer> buffer_;
  Buffer spare_;
};

}  // namespace lanefold::cpu
