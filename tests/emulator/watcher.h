// A runtime around a real one. It sets the conditions of each launch, poisons scratch, reports what
// the device is asked to do, and stands in for graphs.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "gpu/runtime.h"
#include "vendor.h"

namespace emulator {

using lanefold::i64;
namespace gpu = lanefold::gpu;

// These two are mirrored in native.py.
struct Settings {
  i64 seed;
  int resident_blocks;
  int multiprocessors;  // 0 for the device's own number
  bool shrunk;
  bool forward_progress;
  bool counts_traffic;
  bool checks_kernels;
};

// A clear has no name.
using Report = void (*)(const char* name, const char* source, i64 blocks, int threads,
                        i64 scratch_bytes, const Traffic* traffic);

class Watcher final : public gpu::Runtime {
 public:
  using Maker = std::function<std::unique_ptr<gpu::Runtime>()>;

  Watcher(Maker make, bool executes, Report report)
      : make_(std::move(make)), executes_(executes), report_(report) {}

  // Makes the real runtime, if that is still to do, and throws what that throws.
  Watcher* start();
  void configure(const Settings& settings);
  // Runs all that was captured since `forget_graph`.
  void replay() const;
  void forget_graph();

  const lanefold::plan::Device& device() const override { return device_; }
  std::string_view library() const override { return real_->library(); }
  gpu::Function build(const std::string& source, const std::string& name) override;
  void clear(gpu::Buffer buffer, gpu::Stream handle) override;
  void launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
              std::span<const i64> arguments, gpu::Stream handle) override;

  bool is_capturing(gpu::Stream handle) override { return real_->is_capturing(handle); }
  lanefold::u64 id_of(gpu::Stream handle) override { return real_->id_of(handle); }
  void wait(gpu::Stream handle) override { real_->wait(handle); }
  void beside_captures(const std::function<void()>& work) override { real_->beside_captures(work); }
  std::optional<std::string> recall_verdict(const std::string& source) const override {
    return real_->recall_verdict(source);
  }
  void keep_verdict(const std::string& source, const std::string& verdict) const override {
    real_->keep_verdict(source, verdict);
  }

 private:
  struct Built {
    std::string name;
    std::string source;
    gpu::Function function;
    bool reads_earlier_scratch;
  };

  bool is_kept(const gpu::Buffer& scratch);
  // Does the work now, or else adds it to the graph.
  void queue(const std::function<void()>& work);
  // torch's allocator holds a graph's scratch for it. This does, with memory of its own.
  gpu::Buffer held(gpu::Buffer scratch);
  void run(const Built& built, i64 blocks, int threads, gpu::Buffers buffers,
           std::span<const i64> arguments);

  Maker make_;
  std::unique_ptr<gpu::Runtime> real_;
  bool executes_;
  Report report_;
  Settings settings_{};
  std::atomic<uint64_t> seed_ = 0;
  lanefold::plan::Device device_;

  std::mutex mutex_;
  std::set<const void*> kept_;
  std::vector<std::function<void()>> graph_;
  std::map<const void*, std::vector<i64>> graph_memory_;
};

}  // namespace emulator
