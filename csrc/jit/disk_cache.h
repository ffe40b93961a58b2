// Compiled kernels, kept between processes. Any entry may be deleted at any time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace lanefold::jit {

// Returns an empty string if the file cannot be read.
std::string contents_of(const std::filesystem::path& file);

class DiskCache {
 public:
  static constexpr std::uintmax_t kMostBytes = 256 << 20;

  // An empty path keeps nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // $LANEFOLD_CACHE_DIR, or else lanefold/ in the user's cache folder.
  static std::filesystem::path default_folder();

  // The key is all that went into the binary. A damaged entry is a miss.
  std::optional<std::string> find(const std::string& key) const;
  // Does nothing if the folder cannot be written. Past kMostBytes, the entries that have gone
  // unused the longest are deleted.
  void keep(const std::string& key, const std::string& binary) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace lanefold::jit
