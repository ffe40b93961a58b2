// What the stand-ins for the vendors' libraries share, and their controls.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "machine.h"

namespace emulator {

// Compiles `source` into a shared library at `path`, or writes the log there and returns false.
using HostCompiler = bool (*)(const char* platform, const char* source, const char* name,
                              const char* path);
inline HostCompiler host_compiler = nullptr;

// What the CUDA stand-ins answer a runtime that is starting. It is mirrored in native.py.
struct Installation {
  int architecture;
  int nvrtc_patch;
  bool has_driver;
};
inline Installation installation{90, 0, true};

// The stream that this thread's work goes on, whatever handle comes with it.
struct Stream {
  uint64_t id = 0;
  bool capturing = false;
};
inline thread_local Stream stream;

// For this thread's next launch, and from its last.
inline thread_local Conditions conditions;
inline thread_local std::map<const void*, void*> tensor_data;
inline thread_local Outcome outcome;

// No two have the same name, or dlopen would take them for one library.
struct TemporaryFile {
  static inline std::atomic<int> count = 0;
  std::filesystem::path path =
      std::filesystem::temp_directory_path() /
      ("lanefold-" + std::to_string(getpid()) + "-" + std::to_string(count++));
  ~TemporaryFile() { std::filesystem::remove(path); }

  std::string contents() const {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
  }
};

inline Kernel* find_kernel(void* library, const char* name) {
  return static_cast<Kernel*>(dlsym(library, (std::string("emulated_") + name).c_str()));
}

}  // namespace emulator
