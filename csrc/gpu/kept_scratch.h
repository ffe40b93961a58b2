// Scratch that a stream keeps from call to call, so that a small call is one launch and no more.
//
// It needs no clearing between calls: kernels leave its counters at zero, and a scan recognises its
// own published words by their epoch. Scans and reductions have separate scratch, as a reduction's
// state could be mistaken for a published word.
#pragma once

#include <map>
#include <mutex>

#include "gpu/host.h"

namespace lanefold::gpu {

class KeptScratch {
 public:
  // The scratch for one launch, which must be queued while the lease is held.
  struct Lease {
    std::unique_lock<std::mutex> lock;
    Buffer buffer;
    i64 epoch;
  };

  // Returns nothing during a capture, as a graph would repeat its epoch and may run on any stream.
  // It also returns nothing if there are too many bytes or too many streams.
  std::optional<Lease> lease(Runtime& runtime, Host& host, const plan::Device& device,
                             plan::Job job, i64 bytes);

 private:
  struct Entry {
    std::mutex mutex;
    Buffer buffer{};
    i64 epoch = 0;  // of the last launch, or 0 if the buffer is still to be cleared
  };

  std::mutex lookup_;
  std::map<std::pair<u64, plan::Job>, Entry> entries_;
};

}  // namespace lanefold::gpu
