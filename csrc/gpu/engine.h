// Runs problems on one GPU, building each kernel on its first use. Any thread may call it.
#pragma once

#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "gpu/runtime.h"
#include "plan/kernels.h"

namespace lanefold::gpu {

class Engine {
 public:
  explicit Engine(Runtime& runtime) : runtime_(runtime) {}

  const plan::Device& device() const { return runtime_.device(); }

  // Whatever can fail does so before the first launch. `allocate` gives scratch of so many bytes,
  // which must stay valid for work on the stream.
  void run(const plan::KernelSpecs& specs, const plan::Problem& problem,
           const std::function<Buffer(i64)>& allocate, Stream stream);

  // Calls `check` the first time that it sees these kernels. If that throws BuildError, so does
  // every later call.
  void check_once(const plan::KernelSpecs& specs, const std::function<void()>& check);

 private:
  // A value that is made once for each key. Making one holds up only those who want the same.
  template <class Key, class Value>
  class Once {
   public:
    template <class Make>
    Value get(const Key& key, Make make);

   private:
    struct Entry {
      std::mutex making;
      std::optional<Value> value;
    };
    std::mutex lookup_;
    std::map<Key, Entry> entries_;
  };

  Runtime& runtime_;
  Once<plan::KernelSpec, Function> functions_;
  Once<plan::KernelSpecs, std::exception_ptr> verdicts_;
};

}  // namespace lanefold::gpu
