// What Python calls: a real runtime over the stand-ins, watched by a runtime around it.
#include <atomic>
#include <cstring>
#include <fstream>
#include <utility>

#include "cuda/runtime.h"
#include "mps/runtime.h"
#include "plan/problem.h"
#include "vendor.h"

namespace emulator {
namespace {

using lanefold::i64;
namespace cuda = lanefold::cuda;
namespace gpu = lanefold::gpu;
namespace jit = lanefold::jit;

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

using Report = void (*)(const char* name, const char* source, i64 blocks, int threads,
                        i64 scratch_bytes, const Traffic* traffic);

// Small enough that a few thousand elements reach every level of every tree.
constexpr lanefold::plan::Grouping kShrunk{.threads = 64,
                                           .staged_bytes = 24,
                                           .row_loads = 2,
                                           .column_loads = 2,
                                           .column_bytes = 32,
                                           .fanout = 4,
                                           .least_fanout = 4,
                                           .unsplit_trips = 2,
                                           .part_trips = 1,
                                           .split_blocks = 256};

class Watcher final : public gpu::Runtime {
 public:
  Watcher(std::unique_ptr<gpu::Runtime> real, bool executes, Report report)
      : real_(std::move(real)), executes_(executes), report_(report) {}

  void configure(const Settings& settings) {
    settings_ = settings;
    seed_ = settings.seed;
    device_ = real_->device();
    device_.forward_progress &= settings.forward_progress;
    device_.checks_kernels &= settings.checks_kernels && executes_;
    if (settings.multiprocessors > 0) device_.multiprocessors = settings.multiprocessors;
    if (settings.shrunk) device_.grouping = kShrunk;
  }

  // Every call begins by asking this.
  const lanefold::plan::Device& device() const override {
    scratch_is_fresh = true;
    return device_;
  }

  std::string_view library() const override { return real_->library(); }

  gpu::Function build(const std::string& source, const std::string& name) override {
    return new Built{name, source, executes_ ? real_->build(source, name) : nullptr};
  }

  void clear(gpu::Buffer buffer, gpu::Stream stream) override {
    scratch_is_fresh = false;
    if (executes_) real_->clear(buffer, stream);
  }

  void launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
              std::span<const i64> arguments, gpu::Stream stream) override {
    const auto& built = *static_cast<Built*>(function);
    const gpu::Buffer scratch = buffers.back();
    outcome = {};
    if (executes_) {
      if (std::exchange(scratch_is_fresh, false) && scratch.bytes > 0) {
        std::memset(scratch.data, kPoison, scratch.bytes);
      }
      conditions = {seed_++, settings_.resident_blocks, settings_.counts_traffic, {}};
      tensor_data.clear();
      for (const gpu::Buffer& buffer : buffers) {
        const bool writable =
            &buffer == &buffers.back() ||
            lanefold::plan::is_result(static_cast<lanefold::Operand>(&buffer - buffers.data()));
        tensor_data[buffer.tensor] = buffer.data;
        conditions.regions.push_back({static_cast<char*>(buffer.data), buffer.bytes, writable});
      }
      real_->launch(built.function, blocks, threads, buffers, arguments, stream);
    }
    report_(built.name.c_str(), built.source.c_str(), blocks, threads, scratch.bytes,
            &outcome.traffic);
  }

 private:
  struct Built {
    std::string name;
    std::string source;
    gpu::Function function;
  };

  static inline thread_local bool scratch_is_fresh = false;
  std::unique_ptr<gpu::Runtime> real_;
  bool executes_;
  Report report_;
  Settings settings_{};
  std::atomic<uint64_t> seed_ = 0;
  lanefold::plan::Device device_;
};

// Returns the message of what `work` throws, or null.
template <class Work>
const char* attempt(Work work) {
  static thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

EMULATOR_API gpu::Runtime* emulator_create(const char* platform, const char* self,
                                           const char* cache, int torch_minor, bool executes,
                                           HostCompiler compiler, Report report) {
  host_compiler = compiler;
  if (std::string_view(platform) == "metal") {
    return new Watcher(std::make_unique<lanefold::mps::Runtime>(self, torch_minor), executes,
                       report);
  }
  return new Watcher(
      std::make_unique<cuda::Runtime>(self, cuda::Compiler(self, jit::DiskCache(cache)), 0),
      executes, report);
}

EMULATOR_API void emulator_configure(gpu::Runtime* runtime, const Settings* settings) {
  static_cast<Watcher*>(runtime)->configure(*settings);
}

// Runs a kernel that a test wrote, after the library's source unless it is `bare`.
EMULATOR_API const char* emulator_run_source(gpu::Runtime* runtime, const char* source,
                                             const char* name, i64 blocks, int threads,
                                             const gpu::Buffer* buffers, bool bare) {
  return attempt([&] {
    const std::array<i64, 1> arguments{};
    runtime->device();
    runtime->launch(runtime->build(std::string(bare ? "" : runtime->library()) + source, name),
                    blocks, threads, {buffers, lanefold::kMoreResults + 1}, arguments, nullptr);
  });
}

// Compiles with a real NVRTC, as the CUDA runtime would, and writes the image to `path`.
EMULATOR_API const char* emulator_run_nvrtc(const char* nvrtc, const char* cache,
                                            const char* source, int architecture,
                                            const char* path) {
  return attempt([&] {
    const cuda::Compiler compiler(nvrtc, jit::DiskCache(cache));
    std::ofstream(path, std::ios::binary) << compiler.compile(source, "kernel", architecture);
  });
}

}  // namespace emulator
