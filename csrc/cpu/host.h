// What the CPU back end borrows from torch and the operating system.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "monoids/vocabulary.h"

namespace lanefold::cpu {

// The threads that torch allows this call.
int thread_count();

// Cuts [0, count) into one range for each of at most `threads` threads. They all work in the
// caller's floating-point mode.
void parallel_for(i64 count, int threads, const std::function<void(i64, i64)>& work);

// Builds a shared library with the host's compiler. Throws jit::BuildError with its log.
void compile(const std::string& source, const std::string& flags, const std::string& path);

// Memory from torch's allocator, aligned for any vector.
class Scratch {
 public:
  explicit Scratch(i64 bytes);
  std::byte* data() const { return data_.get(); }

 private:
  std::shared_ptr<std::byte> data_;
};

// Call this on fresh memory before it is first written. Page faults, not arithmetic, bound a scan
// into many megabytes of small pages.
void prefer_huge_pages(void* data, i64 bytes);

}  // namespace lanefold::cpu
