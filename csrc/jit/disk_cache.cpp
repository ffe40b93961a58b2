// An entry is its whole key, a checksum and the binary, in a file named by the key's hash.
#include "jit/disk_cache.h"

#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

namespace lanefold::jit {
namespace {

std::string digest(std::string_view text) {
  return std::to_string(std::hash<std::string_view>{}(text));
}

std::string entry_of(const std::string& key, const std::string& binary) {
  return key + digest(binary) + '\n' + binary;
}

std::filesystem::path from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

std::string contents_of(const std::filesystem::path& file) {
  std::ostringstream contents;
  contents << std::ifstream(file, std::ios::binary).rdbuf();
  return contents.str();
}

std::filesystem::path DiskCache::default_folder() {
  if (auto folder = from_environment("LANEFOLD_CACHE_DIR"); !folder.empty()) return folder;
  if (const auto caches = from_environment("XDG_CACHE_HOME"); !caches.empty()) {
    return caches / "lanefold";
  }
  const auto home = from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "lanefold";
}

std::optional<std::string> DiskCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string entry = contents_of(folder_ / digest(key));
  const size_t end_of_checksum = entry.find('\n', key.size());
  if (end_of_checksum == std::string::npos) return std::nullopt;
  std::string binary = entry.substr(end_of_checksum + 1);
  if (entry != entry_of(key, binary)) return std::nullopt;
  return binary;
}

void DiskCache::keep(const std::string& key, const std::string& binary) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  // A rename is atomic, so no reader sees half an entry.
  const auto draft = folder_ / (digest(key) + "." + std::to_string(std::random_device{}()));
  std::ofstream file(draft, std::ios::binary);
  file << entry_of(key, binary);
  file.close();
  if (file) std::filesystem::rename(draft, folder_ / digest(key), ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace lanefold::jit
