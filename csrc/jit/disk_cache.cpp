// An entry is a checksum and the binary, in a file named by the digest of its key.
#include "jit/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <random>
#include <sstream>
#include <vector>

namespace lanefold::jit {
namespace {

// The folder may be one that a user keeps other files in, and those must never be deleted.
constexpr std::string_view kSuffix = ".lanefold";
constexpr size_t kDigestDigits = 32;

// FNV-1a of 128 bits, which is wide enough that no two keys meet by chance.
std::string digest(std::string_view text) {
  using Word = unsigned __int128;
  constexpr Word kPrime = (Word{1} << 88) + 0x13b;
  Word hash = Word{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
  for (const unsigned char byte : text) hash = (hash ^ byte) * kPrime;
  std::string digits;
  for (; digits.size() < kDigestDigits; hash >>= 4) digits += "0123456789abcdef"[hash & 15];
  return digits;
}

// The checksum covers the name too, so that an entry under another's name is a miss.
std::string entry_of(const std::string& name, const std::string& binary) {
  return digest(name + binary) + binary;
}

// Deletes the oldest entries until the rest fit. It lists them through POSIX, as torch exports some
// std::filesystem symbols that do not work with the standard library's others.
void prune(const std::filesystem::path& folder) {
  struct File {
    time_t used;
    std::uintmax_t bytes;
    std::string name;
  };
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (listing == nullptr) return;
  std::vector<File> files;
  while (const dirent* entry = readdir(listing.get())) {
    const std::string name = entry->d_name;
    struct stat status{};
    if (name.ends_with(kSuffix) && name.find('.') == kDigestDigits &&
        fstatat(dirfd(listing.get()), name.c_str(), &status, 0) == 0) {
      files.push_back({status.st_mtime, static_cast<std::uintmax_t>(status.st_size), name});
    }
  }
  std::ranges::sort(files, std::greater(), &File::used);
  std::uintmax_t bytes = 0;
  for (const File& file : files) {
    bytes += file.bytes;
    if (bytes > DiskCache::kMostBytes) unlinkat(dirfd(listing.get()), file.name.c_str(), 0);
  }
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
  const std::string name = digest(key).append(kSuffix);
  const std::string entry = contents_of(folder_ / name);
  std::string binary = entry.substr(std::min(kDigestDigits, entry.size()));
  if (entry != entry_of(name, binary)) return std::nullopt;
  // Touching the file makes its modification time the time of its last use.
  utimensat(AT_FDCWD, (folder_ / name).c_str(), nullptr, 0);
  return binary;
}

void DiskCache::keep(const std::string& key, const std::string& binary) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  // A rename is atomic, so no reader sees half an entry. A draft that a crash leaves is pruned too.
  const std::string stem = digest(key);
  const std::string name = std::string(stem).append(kSuffix);
  const auto draft =
      folder_ / (stem + "." + std::to_string(std::random_device{}())).append(kSuffix);
  std::ofstream file(draft, std::ios::binary);
  file << entry_of(name, binary);
  file.close();
  if (file) std::filesystem::rename(draft, folder_ / name, ignored);
  std::filesystem::remove(draft, ignored);
  prune(folder_);
}

}  // namespace lanefold::jit
