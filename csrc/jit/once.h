#pragma once

#include <unistd.h>

#include <exception>
#include <map>
#include <mutex>
#include <optional>

#include "jit/error.h"
#include "jit/table_mutex.h"

namespace lanefold::jit {

// Makes a value once for each key. Only threads that want the same key wait for one another.
template <class Key, class Value>
class Once {
 public:
  // If `make` throws LastingError, so does every later call. After any other error it runs again.
  template <class Make>
  const Value& get(const Key& key, Make make) {
    std::unique_lock table(table_mutex());
    Entry& entry = entries_[key];
    if (entry.value) return *entry.value;
    std::mutex& turn = entry.making[getpid()];
    table.unlock();

    const std::scoped_lock making(turn);
    if (entry.value) return *entry.value;
    if (entry.failure) std::rethrow_exception(entry.failure);
    try {
      Value value = make();
      const std::scoped_lock insertion(table_mutex());
      return entry.value.emplace(std::move(value));
    } catch (const LastingError&) {
      entry.failure = std::current_exception();
      throw;
    }
  }

 private:
  struct Entry {
    // Each process has its own mutex, as a forked child lacks the thread that holds its parent's.
    std::map<pid_t, std::mutex> making;
    std::optional<Value> value;
    std::exception_ptr failure;
  };
  std::map<Key, Entry> entries_;
};

}  // namespace lanefold::jit
