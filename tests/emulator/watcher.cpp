#include "watcher.h"

#include <cstring>
#include <utility>

#include "plan/problem.h"

namespace emulator {
namespace {

// Small enough that a few thousand elements reach every level of every tree.
constexpr lanefold::plan::Grouping kShrunk{.threads = 64,
                                           .staged_bytes = 24,
                                           .row_loads = 2,
                                           .column_loads = 2,
                                           .column_bytes = 32,
                                           .fanout = 4,
                                           .least_fanout = 4,
                                           .unsplit_trips = 2,
                                           .chunk_trips = 1,
                                           .split_blocks = 256};
constexpr int kShrunkSmallElements = 256;
constexpr int kShrunkEpochs = 5;
constexpr size_t kMostGraphScratchWords = 1 << 17;

// What this thread has cleared of the scratch for its next launch.
thread_local i64 cleared_bytes = 0;

}  // namespace

Watcher* Watcher::start() {
  if (real_ == nullptr) real_ = make_();
  configure(settings_);
  return this;
}

void Watcher::configure(const Settings& settings) {
  settings_ = settings;
  seed_ = settings.seed;
  if (real_ == nullptr) return;
  device_ = real_->device();
  device_.forward_progress &= settings.forward_progress;
  device_.checks_kernels &= settings.checks_kernels && executes_;
  if (settings.multiprocessors > 0) device_.multiprocessors = settings.multiprocessors;
  if (!settings.shrunk) return;
  device_.grouping = kShrunk;
  device_.small_elements = kShrunkSmallElements;
  device_.epochs = kShrunkEpochs;
}

void Watcher::replay() const {
  for (const auto& work : graph_) work();
}

void Watcher::forget_graph() {
  graph_.clear();
  graph_memory_.clear();
}

gpu::Function Watcher::build(const std::string& source, const std::string& name) {
  const auto has = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  const bool reads =
      has(name, "scan_level") || has(name, "reduce_parts") || has(source, "kSchedule = kRescan");
  return new Built{name, source, executes_ ? real_->build(source, name) : nullptr, reads};
}

bool Watcher::is_kept(const gpu::Buffer& scratch) {
  const std::scoped_lock lock(mutex_);
  return kept_.contains(scratch.data);
}

void Watcher::queue(const std::function<void()>& work) {
  stream.capturing ? graph_.push_back(work) : work();
}

gpu::Buffer Watcher::held(gpu::Buffer scratch) {
  if (!stream.capturing || scratch.bytes == 0 || is_kept(scratch)) return scratch;
  scratch.data =
      graph_memory_.try_emplace(scratch.data, kMostGraphScratchWords).first->second.data();
  return scratch;
}

void Watcher::clear(gpu::Buffer buffer, gpu::Stream /*handle*/) {
  if (buffer.bytes == device_.kept_scratch_bytes) {
    const std::scoped_lock lock(mutex_);
    kept_.insert(buffer.data);
  }
  report_(nullptr, nullptr, 0, 0, buffer.bytes, &outcome.traffic);
  if (!executes_) return;
  queue([this, buffer = held(buffer)] {
    cleared_bytes = buffer.bytes;
    real_->clear(buffer, nullptr);
  });
}

void Watcher::launch(gpu::Function function, i64 blocks, int threads, gpu::Buffers buffers,
                     std::span<const i64> arguments, gpu::Stream /*handle*/) {
  const auto& built = *static_cast<Built*>(function);
  std::vector<gpu::Buffer> own_buffers(buffers.begin(), buffers.end());
  own_buffers.back() = held(buffers.back());
  outcome = {};
  if (executes_) {
    queue([=, this, &built, words = std::vector(arguments.begin(), arguments.end())] {
      run(built, blocks, threads, own_buffers, words);
    });
  }
  report_(built.name.c_str(), built.source.c_str(), blocks, threads, buffers.back().bytes,
          &outcome.traffic);
}

void Watcher::run(const Built& built, i64 blocks, int threads, gpu::Buffers buffers,
                  std::span<const i64> arguments) {
  const gpu::Buffer& scratch = buffers.back();
  // The check of offsets goes between a clear and the scan that it is for.
  if (built.name.find("empty_segments") == std::string::npos) {
    const i64 clean = std::exchange(cleared_bytes, 0);
    if (!built.reads_earlier_scratch && !is_kept(scratch) && clean < scratch.bytes) {
      std::memset(static_cast<char*>(scratch.data) + clean, kPoison, scratch.bytes - clean);
    }
  }
  conditions = {seed_++, settings_.resident_blocks, settings_.counts_traffic, {}};
  tensor_data.clear();
  for (const gpu::Buffer& buffer : buffers) {
    const bool writable =
        &buffer == &scratch ||
        lanefold::plan::is_result(static_cast<lanefold::Operand>(&buffer - buffers.data()));
    tensor_data[buffer.tensor] = buffer.data;
    conditions.regions.push_back({static_cast<char*>(buffer.data), buffer.bytes, writable});
  }
  real_->launch(built.function, blocks, threads, buffers, arguments, nullptr);
}

}  // namespace emulator
