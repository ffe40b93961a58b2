#include "memory.h"

#include <algorithm>
#include <array>

namespace emulator {
namespace {

constexpr int kSectorBytes = 32;
constexpr int kBanks = 32;

bool within(const Access& access, const char* data, size_t bytes) {
  return access.address >= data && access.address + access.bytes <= data + bytes;
}

template <class T>
T& grown_to(std::vector<T>& values, size_t index) {
  if (values.size() <= index) values.resize(index + 1);
  return values[index];
}

}  // namespace

void Requests::add(const Access& access, unsigned lanes, uintptr_t first_unit,
                   uintptr_t last_unit) {
  Site& site = sites_[access.site];
  const unsigned visit = grown_to(site.visits, access.thread)++;
  std::vector<size_t>& places = grown_to(site.places, access.thread / lanes);
  while (places.size() <= visit) {
    places.push_back(requests_.size());
    requests_.emplace_back().reserve(kBanks);
  }
  Request& request = requests_[places[visit]];
  for (uintptr_t unit = first_unit; unit <= last_unit; ++unit) {
    if (std::ranges::find(request, unit) == request.end()) request.push_back(unit);
  }
}

SharedMemory::SharedMemory(std::span<char> section)
    : section_(section),
      contents_(section.size(), static_cast<char>(kPoison)),
      bytes_(section.size()) {}

void SharedMemory::swap_in() const { std::ranges::copy(contents_, section_.begin()); }
void SharedMemory::swap_out() { std::ranges::copy(section_, contents_.begin()); }

bool SharedMemory::holds(const Access& access) const {
  return within(access, section_.data(), section_.size());
}

bool SharedMemory::races(const Access& access) {
  const auto by_another = [&](Touch touch) {
    return touch.epoch == epoch_ && touch.thread != access.thread;
  };
  const size_t offset = access.address - section_.data();
  for (Byte& byte : std::span(bytes_).subspan(offset, access.bytes)) {
    if (by_another(byte.written) || (access.write && by_another(byte.read))) return true;
    if (access.write) {
      byte.written = {epoch_, access.thread};
    } else {
      byte.read = {epoch_, by_another(byte.read) ? kSeveral : access.thread};
    }
  }
  return false;
}

void SharedMemory::count(const Access& access) {
  const size_t offset = access.address - section_.data();
  const unsigned lanes = kBanks / std::clamp<size_t>(access.bytes / 4, 1, 4);
  requests_.add(access, lanes, offset / 4, (offset + access.bytes - 1) / 4);
}

void SharedMemory::add_counts_to(Traffic& traffic) const {
  for (const auto& words : requests_.all()) {
    std::array<int, kBanks> passes{};
    for (const size_t word : words) ++passes[word % kBanks];
    ++traffic.shared_requests;
    traffic.bank_conflicts += std::ranges::max(passes) - 1;
  }
  traffic.barriers += epoch_ - 1;
}

bool GlobalMemory::allows(const Access& access) const {
  return std::ranges::any_of(regions_, [&](const Region& region) {
    return within(access, region.data, region.bytes) && (region.writable || !access.write);
  });
}

void GlobalMemory::count(const Access& access) {
  if (!counts_) return;
  const auto address = reinterpret_cast<uintptr_t>(access.address);
  BlockLog& log = logs_[access.block];
  const uintptr_t first = address / kSectorBytes;
  const uintptr_t last = (address + access.bytes - 1) / kSectorBytes;
  auto& seen = access.coherent ? coherent_sectors_ : log.sectors;
  for (uintptr_t sector = first; sector <= last; ++sector) {
    if (seen.insert(2 * sector + (access.write ? 1 : 0)).second) traffic_.moved += kSectorBytes;
  }
  if (access.coherent) return;
  log.requests.add(access, kWarp, first, last);
  traffic_.bytes += static_cast<int64_t>(access.bytes);
}

void GlobalMemory::retire(unsigned block, const SharedMemory& shared) {
  if (!counts_) return;
  shared.add_counts_to(traffic_);
  for (const auto& sectors : logs_[block].requests.all()) traffic_.sectors += std::ssize(sectors);
  logs_.erase(block);
}

}  // namespace emulator
