// A GPU that is harsher than hardware: few blocks are resident, and blocks, warps and lanes run in
// seeded, hostile orders.
#pragma once

#include <string>

#include "memory.h"

#define EMULATOR_API extern "C" __attribute__((visibility("default")))

namespace emulator {

// What kernel_side.h exports for each kernel.
struct Kernel {
  void (*call)(void** parameters);
  char* shared_begin;
  char* shared_end;
};

struct Conditions {
  uint64_t seed = 0;
  int resident_blocks = 3;
  bool counts_traffic = false;
  std::vector<Region> regions;
  bool flushes_subnormals = false;
};

struct Outcome {
  std::string fault;  // empty if there was none
  Traffic traffic;
};

// One launch runs at a time.
Outcome run(const Kernel& kernel, unsigned blocks, unsigned threads, void** parameters,
            const Conditions& conditions);

}  // namespace emulator
