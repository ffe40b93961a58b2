// From a call's tensors to a problem, which a back end then solves.
#pragma once

#include "ops/call.h"

namespace lanefold::ops {

// Fills the results, which are followed by the state if that is wanted. The input is not empty.
void fold(const Call& call, const Tensors& results);

// The steps of a call on a shard. An opaque state has the shape of the call's ends, and then a dim
// of words. Only calls with the same operator, dtypes, options and back end can share states.

// Returns the state of this shard alone, without `initial`, and fills a reduction's results for it.
// A scan may use its results as scratch.
at::Tensor fold_to_state(const Call& call, const Tensors& results);

// Returns the state of `initial` followed by `states`, which are stacked along dim 0, and fills a
// reduction's results from it. On the host, `length` is the number of elements in a whole line.
at::Tensor merge_states(const Call& call, const Tensors& results, const at::Tensor& states,
                        int64_t length);

// The same for a scan, but as the value that `return_state` gives and `initial` takes.
at::Tensor merge_to_initial(const Call& call, const at::Tensor& states);

// Fills a scan's results, with `state` in the place of `initial`.
void scan_from_state(const Call& call, const Tensors& results, const at::Tensor& state);

}  // namespace lanefold::ops
