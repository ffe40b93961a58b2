// What a GPU vendor's back end supplies. One Runtime stands for one device.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "jit/error.h"
#include "kernels/arguments.h"
#include "plan/device.h"

namespace lanefold::gpu {

// Device memory that a kernel may touch. A launch has one buffer for each operand, then scratch.
struct Buffer {
  void* data;
  i64 bytes;
  const void* tensor;  // the at::Tensor that begins at `data`, for a runtime that binds tensors
};
using Buffers = std::span<const Buffer>;

// Handles that only their runtime understands.
using Function = void*;
using Stream = void*;

class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual const plan::Device& device() const = 0;
  // The platform header and the kernels, as one text.
  virtual std::string_view library() const = 0;
  // Throws jit::BuildError.
  virtual Function build(const std::string& source, const std::string& name) = 0;

  virtual void clear(Buffer buffer, Stream stream) = 0;
  virtual void launch(Function function, i64 blocks, int threads, Buffers buffers,
                      std::span<const i64> arguments, Stream stream) = 0;

  // The remaining methods have defaults for a vendor with no graphs and its own compiler cache.

  // Whether work on the stream is being recorded in a graph, and not run.
  virtual bool is_capturing(Stream /*stream*/) { return false; }
  // An id that no other stream has had. A handle will not do, as handles are reused.
  virtual u64 id_of(Stream /*stream*/) { return 0; }
  // Waits for copies that torch has only queued.
  virtual void wait(Stream /*stream*/) {}
  // Does work that allocates or waits, with no harm to a capture on another stream.
  virtual void beside_captures(const std::function<void()>& work) { work(); }

  // What the known-answer check of this source found in an earlier process.
  virtual std::optional<std::string> recall_verdict(const std::string& /*source*/) const {
    return std::nullopt;
  }
  virtual void keep_verdict(const std::string& /*source*/, const std::string& /*verdict*/) const {}
};

}  // namespace lanefold::gpu
