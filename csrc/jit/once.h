#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace lanefold::jit {

// A value that is made once for each key. Making one holds up only those who want the same.
template <class Key, class Value>
class Once {
 public:
  // If `make` throws, the next caller tries again.
  template <class Make>
  const Value& get(const Key& key, Make make) {
    std::unique_lock lookup(lookup_);
    Entry& entry = entries_[key];
    lookup.unlock();
    const std::scoped_lock making(entry.making);
    return entry.value ? *entry.value : entry.value.emplace(make());
  }

 private:
  struct Entry {
    std::mutex making;
    std::optional<Value> value;
  };
  std::mutex lookup_;
  std::map<Key, Entry> entries_;
};

}  // namespace lanefold::jit
