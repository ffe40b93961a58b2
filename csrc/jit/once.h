#pragma once

#include <exception>
#include <map>
#include <mutex>
#include <optional>

#include "jit/error.h"

namespace lanefold::jit {

// A value that is made once for each key. Making one holds up only those who want the same.
template <class Key, class Value>
class Once {
 public:
  // If `make` throws LastingError, so does every later call. After any other error it runs again.
  template <class Make>
  const Value& get(const Key& key, Make make) {
    std::unique_lock lookup(lookup_);
    Entry& entry = entries_[key];
    lookup.unlock();
    const std::scoped_lock making(entry.making);
    if (entry.failure) std::rethrow_exception(entry.failure);
    try {
      return entry.value ? *entry.value : entry.value.emplace(make());
    } catch (const LastingError&) {
      entry.failure = std::current_exception();
      throw;
    }
  }

 private:
  struct Entry {
    std::mutex making;
    std::optional<Value> value;
    std::exception_ptr failure;
  };
  std::mutex lookup_;
  std::map<Key, Entry> entries_;
};

}  // namespace lanefold::jit
