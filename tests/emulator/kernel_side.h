// What every emulated kernel shares: its calls into the machine, and its way of being exported.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the toolchain's names
#pragma once

extern "C" {
unsigned emulator_thread();
unsigned emulator_block();
void emulator_barrier();
// A mask of 0 stands for whichever lanes arrive.
unsigned emulator_shuffle(unsigned mask, unsigned word, unsigned lane);
void emulator_wait();
void emulator_access_16(const void* address, bool write);
// The copy lands only when its thread waits for it.
void emulator_start_copy(void* to, const void* from, int bytes);
void emulator_await_copies();
void emulator_assert(bool holds, const char* condition);
void __tsan_volatile_write4(void* address);
extern __attribute__((weak, visibility("hidden"))) char __start_emulated_shared[],
    __stop_emulated_shared[];
}

// The machine swaps this section's contents whenever it turns to another block.
#define EMULATOR_SHARED static __attribute__((section("emulated_shared"), aligned(16)))
#define EMULATOR_UNWATCHED static __attribute__((no_sanitize("thread"), noinline))

EMULATOR_UNWATCHED void emulator_copy(void* to, const void* from, unsigned long bytes) {
  __builtin_memcpy(to, from, bytes);
}

// For `emulated_call(void**)`, which translate.py writes. The layout is that of `emulator::Kernel`.
#define EMULATOR_EXPORT(name)                                      \
  extern "C" __attribute__((visibility("default"))) const struct { \
    void (*call)(void**);                                          \
    char* shared_begin;                                            \
    char* shared_end;                                              \
  } emulated_##name = {emulated_call, __start_emulated_shared, __stop_emulated_shared};
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
