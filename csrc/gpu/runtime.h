// What a GPU vendor's back end supplies. One Runtime stands for one device.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "jit/error.h"
#include "kernels/arguments.h"
#include "plan/device.h"

namespace lanefold::gpu {

// Device memory that a kernel may touch: as many operands as it has, then scratch.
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
  virtual Function build(const std::string& source, const std::string& name) = 0;

  virtual void clear(Buffer buffer, Stream stream) = 0;
  virtual void launch(Function function, i64 blocks, int threads, Buffers buffers,
                      std::span<const i64> arguments, Stream stream) = 0;
};

}  // namespace lanefold::gpu
