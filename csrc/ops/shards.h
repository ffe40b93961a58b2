// A call on lines that are cut into shards, each of which another process may hold. It takes two
// steps. A row X of the table has an operator for each, which takes the row's own arguments first:
//
//   _fold_X(..., summarises)                 folds one shard, and returns a list of small tensors
//   _merge_X(..., gathered, place, groups)   takes those of all shards, each stacked along dim 0
//
// The merge returns the results and then the merged state, or the recurrence's carry. A reduction's
// results are those of the whole lines, and a scan's are those of the shard at `place`. Gradients
// are for that shard. `_run_program.shard` takes both steps for a reduction of a user's map.
#pragma once

#include <torch/library.h>

#include "ops/call.h"

namespace lanefold::ops {

// The tensors that the fold returns.
enum Gathered : u8 {
  kStates,     // the opaque state of each line
  kLengths,    // the number of positions that a line has in the shard
  kSummaries,  // and all that follow, if a gradient is wanted; see `summary_of`
};

// What the merge is told of all the shards. For any other call, nothing has been gathered.
struct Shards {
  explicit Shards(const Request& request);

  int64_t count() const { return gathered[kStates].size(0); }
  // How many shards come before this one in the direction of travel.
  int64_t earlier() const { return reverse ? count() - 1 - place : place; }
  // Entries that are stacked by place, in the order of travel.
  at::Tensor in_order(const at::Tensor& stacked) const {
    return reverse ? stacked.flip(0) : stacked;
  }
  // Each of these tensors from every shard, stacked in the order of travel. All shards must call
  // it.
  std::vector<at::Tensor> exchange(at::TensorList tensors) const;

  std::vector<at::Tensor> gathered;
  int64_t place = 0;
  c10::IValue groups;  // the names of the process groups that hold the shards
  bool reverse;
};

// The merge if anything has been gathered, and else the fold.
Tensors shard_step(const Call& call, bool summarises);

void define_shard_steps(torch::Library& library, const Operator& op,
                        const c10::FunctionSchema& plain);

}  // namespace lanefold::ops
