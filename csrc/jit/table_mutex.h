#pragma once

#include <pthread.h>

#include <mutex>

namespace lanefold::jit {

// Guards the tables of every `Once`, and is held only to look up or insert. A fork waits for the
// mutex, so a child finds every table whole and the mutex free.
inline std::mutex& table_mutex() {
  static auto& mutex = *new std::mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace lanefold::jit
