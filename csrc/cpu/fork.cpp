// GNU OpenMP keeps a team of workers for each thread that has run a parallel loop. A forked child
// has the team's records but not its workers, so its first parallel loop never ends. Stock's scans
// are serial, and neither start a team nor need one. For a program that forks to run as it did, the
// team is dismissed before each fork, and parent and child each start another when they need it.
// LLVM's OpenMP, which torch has on macOS, sees to forks itself.
#include "cpu/fork.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

namespace lanefold::cpu {

#ifdef __linux__
namespace {

std::string text_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// Whether this process came of a fork, and has run no other program since. See proc_pid_stat(5).
bool is_forked() {
  constexpr unsigned kForkNoExec = 0x40;
  constexpr int kFieldsFromNameToFlags = 7;
  const std::string stat = text_of("/proc/self/stat");
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int k = 1; k < kFieldsFromNameToFlags; ++k) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkNoExec) != 0;
}

bool parent_may_have_openmp() {
  const std::string maps = text_of("/proc/" + std::to_string(getppid()) + "/maps");
  return maps.empty() || maps.find("libgomp") != std::string::npos;
}

// No team was dismissed for a fork that came before this library was loaded.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
bool lost_threads = is_forked() && parent_may_have_openmp();

// This function is new in OpenMP 5. It is found by name so that the library links no runtime.
const auto pause_openmp =
    reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));

void before_fork() {
  constexpr int kSoftPause = 1;
  if (pause_openmp != nullptr && !lost_threads) pause_openmp(kSoftPause);
}

void in_child() { lost_threads |= pause_openmp == nullptr; }

[[maybe_unused]] const int registered = pthread_atfork(before_fork, nullptr, in_child);

}  // namespace

bool may_have_lost_threads() { return lost_threads; }
#else
bool may_have_lost_threads() { return false; }
#endif

}  // namespace lanefold::cpu
