// What an engine borrows from torch for one call.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "gpu/runtime.h"
#include "plan/kernels.h"

namespace lanefold::gpu {

// The known-answer check's complaint, which is empty if the kernels passed. There is no verdict if
// the right answer could not be computed.
using Verdict = std::optional<std::string>;

class Host {
 public:
  // Launches the kernels under check on a probe, with fresh scratch. It returns the counters in
  // that scratch, which the kernels must leave at zero.
  using Solver = std::function<Buffer(const plan::Problem&)>;

  virtual ~Host() = default;

  virtual Stream stream() const = 0;
  // Memory for the launches that follow on the stream.
  virtual Buffer allocate(i64 bytes) = 0;
  // Memory for the stream that is never freed.
  virtual Buffer allocate_for_good(i64 bytes) = 0;
  virtual Verdict check(const plan::KernelSpecs& specs, const plan::Problem& problem,
                        const Solver& solve) = 0;
};

}  // namespace lanefold::gpu
