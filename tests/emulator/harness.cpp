// What Python calls: a real runtime over the stand-ins, with a watcher around it.
#include <fstream>

#include "cuda/runtime.h"
#include "mps/runtime.h"
#include "watcher.h"

namespace emulator {
namespace {

namespace cuda = lanefold::cuda;
namespace jit = lanefold::jit;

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

EMULATOR_API Watcher* emulator_create(const char* platform, const char* self, const char* cache,
                                      int torch_minor, const Installation* installed, bool executes,
                                      HostCompiler compiler, Report report) {
  host_compiler = compiler;
  const auto make = [=, metal = std::string_view(platform) == "metal", self = std::string(self),
                     cache = std::string(cache),
                     installed = *installed]() -> std::unique_ptr<gpu::Runtime> {
    if (metal) return std::make_unique<lanefold::mps::Runtime>(self, torch_minor);
    installation = installed;
    return std::make_unique<cuda::Runtime>(self, cuda::Compiler(self, jit::DiskCache(cache)), 0);
  };
  return new Watcher(make, executes, report);
}

// This is for `lanefold_divert_host_tensors` to call.
EMULATOR_API gpu::Runtime* emulator_start(Watcher* watcher) { return watcher->start(); }

EMULATOR_API void emulator_configure(Watcher* watcher, const Settings* settings) {
  watcher->configure(*settings);
}

EMULATOR_API void emulator_set_stream(Watcher* watcher, uint64_t id, bool capturing) {
  stream = {id, capturing};
  if (capturing) watcher->forget_graph();
}

EMULATOR_API const char* emulator_replay(const Watcher* watcher) {
  return attempt([&] { watcher->replay(); });
}

// Runs a kernel that a test wrote, after the library's source unless it is `bare`.
EMULATOR_API const char* emulator_run_source(Watcher* runtime, const char* source, const char* name,
                                             i64 blocks, int threads, const gpu::Buffer* buffers,
                                             bool bare) {
  return attempt([&] {
    constexpr size_t kBuffers = 10;  // nine tensors and scratch, as in native.py
    const std::array<i64, 1> arguments{};
    runtime->launch(runtime->build(std::string(bare ? "" : runtime->library()) + source, name),
                    blocks, threads, {buffers, kBuffers}, arguments, nullptr);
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
