#include "machine.h"

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <list>
#include <mutex>
#include <numeric>
#include <random>

#include "fiber.h"

namespace emulator {
namespace {

constexpr int kMostAccessesInARow = 1 << 22;
constexpr CallPath kPathMultiplier = 0x9e3779b97f4a7c15;

enum class Status : uint8_t { kReady, kWaiting, kAtShuffle, kAtBarrier, kDone };

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Thread {
  Fiber* fiber;
  unsigned index;
  Status status = Status::kReady;
  CallPath site = 0;  // of its shuffle or barrier
  unsigned mask = 0;
  unsigned word = 0;
  unsigned source = 0;
  std::vector<Copy> copies{};
};

struct Block {
  unsigned index;
  SharedMemory shared;
  std::vector<Thread> threads{};
  int64_t stalled_at = -1;  // the machine's progress when this block last could not add to it
};

void thread_body();
std::list<Fiber> all_fibers;
std::vector<Fiber*> idle_fibers;

class Machine {
 public:
  Machine(const Kernel& kernel, void** parameters, const Conditions& conditions)
      : kernel_(kernel),
        parameters_(parameters),
        global_(conditions.regions, conditions.counts_traffic),
        random_(conditions.seed) {}

  Outcome run(unsigned blocks, unsigned threads, size_t most_resident) {
    std::vector<unsigned> pending(blocks);
    std::iota(pending.begin(), pending.end(), 0);
    std::ranges::shuffle(pending, random_);
    while (fault_.empty() && !(pending.empty() && resident_.empty())) {
      for (; !pending.empty() && resident_.size() < most_resident; pending.pop_back()) {
        admit(pending.back(), threads);
      }
      const auto block =
          std::next(resident_.begin(), static_cast<int>(random_() % resident_.size()));
      if (take_turn(*block)) {
        global_.retire(block->index, block->shared);
        release(*block);
        resident_.erase(block);
      } else if (std::ranges::all_of(resident_,
                                     [&](auto& b) { return b.stalled_at == progress_; })) {
        fail("deadlock: every resident block waits for another");
      }
    }
    for (const Block& block : resident_) release(block);
    return {fault_, global_.traffic()};
  }

  // The rest of the public members run on a fiber.
  Thread& thread() const { return *thread_; }
  Block& block() const { return *block_; }
  void call_kernel() const { kernel_.call(parameters_); }

  // Kernels keep frame pointers, so each frame holds its caller's frame and its return address.
  CallPath call_path() const {
    struct Frame {
      const Frame* caller;
      uintptr_t return_address;
    };
    CallPath path = 0;
    for (const auto* frame = static_cast<const Frame*>(__builtin_frame_address(0));
         thread_->fiber->owns(frame); frame = frame->caller) {
      path = (path + frame->return_address) * kPathMultiplier;
    }
    return path;
  }

  void stop(Status status, CallPath site = 0) {
    Thread& self = *thread_;
    self.status = status;
    self.site = site;
    if (status != Status::kWaiting) ++progress_;
    accesses_in_a_row_ = 0;
    self.fiber->yield();
  }

  void access(const void* address, size_t bytes, size_t alignment, bool write, bool coherent) {
    if (thread_->fiber->owns(address)) return;
    const Access access{static_cast<const char*>(address),  bytes,         write,         coherent,
                        global_.counts() ? call_path() : 0, block_->index, thread_->index};
    const char* fault = nullptr;
    if (reinterpret_cast<uintptr_t>(address) % alignment != 0) {
      fault = "misaligned access";
    } else if (block_->shared.holds(access)) {
      if (block_->shared.races(access)) fault = "shared-memory race";
      if (global_.counts()) block_->shared.count(access);
    } else if (global_.allows(access)) {
      global_.count(access);
      if (write) ++progress_;
      if (++accesses_in_a_row_ > kMostAccessesInARow)
        fault = "deadlock: a loop waits without yielding";
    } else {
      fault = write ? "out-of-bounds write" : "out-of-bounds read";
    }
    if (fault != nullptr) trap(fault);
  }

  void trap(const std::string& fault) {
    fail(fault + (" in thread " + std::to_string(thread_->index)));
    stop(Status::kWaiting);  // never to be resumed
  }

 private:
  void fail(const std::string& what) {
    if (fault_.empty()) fault_ = what + " (block " + std::to_string(block_->index) + ")";
  }

  void admit(unsigned index, unsigned threads) {
    Block& block = resident_.emplace_back(
        Block{index, SharedMemory({kernel_.shared_begin, kernel_.shared_end})});
    for (unsigned thread = 0; thread < threads; ++thread) {
      if (idle_fibers.empty()) idle_fibers.push_back(&all_fibers.emplace_back(thread_body));
      block.threads.push_back({idle_fibers.back(), thread});
      idle_fibers.pop_back();
    }
  }

  static void release(const Block& block) {
    for (const Thread& thread : block.threads) {
      if (thread.status != Status::kDone) thread.fiber->restart();
      idle_fibers.push_back(thread.fiber);
    }
  }

  // Runs each warp, one after another, as far as it can go alone. Returns whether the block ended.
  bool take_turn(Block& block) {
    block_ = &block;
    block.shared.swap_in();
    const int64_t before = progress_;
    std::vector<size_t> warps((block.threads.size() + kWarp - 1) / kWarp);
    std::iota(warps.begin(), warps.end(), 0);
    std::ranges::shuffle(warps, random_);
    for (const size_t warp : warps) {
      const auto rest = std::span(block.threads).subspan(warp * kWarp);
      run_warp(rest.first(std::min<size_t>(kWarp, rest.size())));
    }
    block.shared.swap_out();
    if (progress_ == before) block.stalled_at = progress_;

    const auto count = [&](Status status) -> size_t {
      return std::ranges::count(block.threads, status, &Thread::status);
    };
    if (count(Status::kDone) == block.threads.size()) return true;
    if (count(Status::kWaiting) == 0) release_barrier(block);
    return false;
  }

  void run_warp(std::span<Thread> lanes) {
    do {
      const size_t scramble = random_() % kWarp;
      for (size_t k = 0; k < kWarp && fault_.empty(); ++k) {
        if ((k ^ scramble) >= lanes.size()) continue;
        thread_ = &lanes[k ^ scramble];
        if (thread_->status <= Status::kWaiting) thread_->fiber->resume();
      }
    } while (fault_.empty() && exchange(lanes));
  }

  // Completes a shuffle that all of its lanes have reached, and returns whether there was one.
  bool exchange(std::span<Thread> lanes) {
    if (std::ranges::count(lanes, Status::kWaiting, &Thread::status) > 0) return false;
    const auto first = std::ranges::find(lanes, Status::kAtShuffle, &Thread::status);
    if (first == lanes.end()) return false;
    const Thread& leader = *first;
    unsigned arrived = 0;
    std::array<unsigned, kWarp> words;
    words.fill(kPoison * 0x01010101U);
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      const Thread& thread = lanes[lane];
      if (thread.status == Status::kAtShuffle && thread.site == leader.site &&
          thread.mask == leader.mask) {
        arrived |= 1U << lane;
        words[lane] = thread.word;
      }
    }
    // A mask may name lanes that a block's last warp lacks.
    if (leader.mask != 0 && arrived != (leader.mask & ~0U >> (kWarp - lanes.size()))) {
      fail("divergent shuffle in the warp of thread " + std::to_string(leader.index));
      return false;
    }
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      if ((arrived >> lane & 1) == 0) continue;
      lanes[lane].word = words[lanes[lane].source % kWarp];
      lanes[lane].status = Status::kReady;
    }
    return true;
  }

  void release_barrier(Block& block) {
    for (Thread& thread : block.threads) {
      if (thread.status != Status::kAtBarrier || thread.site != block.threads[0].site) {
        return fail("divergent barrier at thread " + std::to_string(thread.index));
      }
      thread.status = Status::kReady;
    }
    block.shared.pass_barrier();
  }

  const Kernel& kernel_;
  void** parameters_;
  GlobalMemory global_;
  std::mt19937_64 random_;
  std::list<Block> resident_;
  Block* block_ = nullptr;
  Thread* thread_ = nullptr;
  int64_t progress_ = 0;
  int accesses_in_a_row_ = 0;
  std::string fault_;
};

Machine* machine = nullptr;

void flush_subnormals() {
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1U << 24);
#endif
}

void thread_body() {
  for (;;) {
    machine->call_kernel();
    machine->stop(Status::kDone);
  }
}

}  // namespace

Outcome run(const Kernel& kernel, unsigned blocks, unsigned threads, void** parameters,
            const Conditions& conditions) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Machine current(kernel, parameters, conditions);
  machine = &current;
  std::fenv_t before;
  std::fegetenv(&before);
  if (conditions.flushes_subnormals) flush_subnormals();
  Outcome outcome = current.run(blocks, threads, conditions.resident_blocks);
  std::fesetenv(&before);
  machine = nullptr;
  return outcome;
}

EMULATOR_API unsigned emulator_thread() { return machine->thread().index; }
EMULATOR_API unsigned emulator_block() { return machine->block().index; }
EMULATOR_API void emulator_barrier() { machine->stop(Status::kAtBarrier, machine->call_path()); }
EMULATOR_API void emulator_wait() { machine->stop(Status::kWaiting); }

EMULATOR_API unsigned emulator_shuffle(unsigned mask, unsigned word, unsigned lane) {
  Thread& thread = machine->thread();
  thread.mask = mask;
  thread.word = word;
  thread.source = lane;
  machine->stop(Status::kAtShuffle, machine->call_path());
  return thread.word;
}

EMULATOR_API void emulator_access_16(const void* address, bool write) {
  machine->access(address, 16, 16, write, false);
}

EMULATOR_API void emulator_start_copy(void* to, const void* from, int bytes) {
  machine->access(from, bytes, bytes, false, false);
  machine->access(to, bytes, bytes, true, false);
  std::memset(to, kPoison, bytes);
  machine->thread().copies.push_back({to, from, bytes});
}

EMULATOR_API void emulator_await_copies() {
  for (const Copy& copy : machine->thread().copies) std::memcpy(copy.to, copy.from, copy.bytes);
  machine->thread().copies.clear();
}

EMULATOR_API void emulator_assert(bool holds, const char* condition) {
  if (!holds) machine->trap(std::string("device-side assert: ") + condition);
}

// Kernels are compiled with -fsanitize=thread but linked without its library, so every load and
// store of theirs calls one of these.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define HOOK(name, bytes, alignment, write, coherent)            \
  EMULATOR_API void __tsan_##name(const void* address) {         \
    machine->access(address, bytes, alignment, write, coherent); \
  }
#define HOOKS(bytes)                                    \
  HOOK(read##bytes, bytes, bytes, false, false)         \
  HOOK(write##bytes, bytes, bytes, true, false)         \
  HOOK(volatile_read##bytes, bytes, bytes, false, true) \
  HOOK(volatile_write##bytes, bytes, bytes, true, true)
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)

// A struct moves as words.
HOOK(read16, 16, 4, false, false)
HOOK(write16, 16, 4, true, false)
EMULATOR_API void __tsan_read_range(const void* address, size_t bytes) {
  machine->access(address, bytes, 4, false, false);
}
EMULATOR_API void __tsan_write_range(const void* address, size_t bytes) {
  machine->access(address, bytes, 4, true, false);
}
EMULATOR_API void __tsan_init() {}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace emulator
