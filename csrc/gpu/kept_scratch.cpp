#include "gpu/kept_scratch.h"

namespace lanefold::gpu {
namespace {

// A program that makes streams without end must not fill the device.
constexpr size_t kMostEntries = 64;

}  // namespace

std::optional<KeptScratch::Lease> KeptScratch::lease(Runtime& runtime, Host& host,
                                                     const plan::Device& device, plan::Job job,
                                                     i64 bytes) {
  Stream stream = host.stream();
  if (bytes > device.kept_scratch_bytes || runtime.is_capturing(stream)) return std::nullopt;
  const std::pair key(runtime.id_of(stream), job);
  std::unique_lock lookup(lookup_);
  if (entries_.size() == kMostEntries && !entries_.contains(key)) return std::nullopt;
  Entry& entry = entries_[key];
  lookup.unlock();

  std::unique_lock lock(entry.mutex);
  if (entry.buffer.data == nullptr)
    entry.buffer = host.allocate_for_good(device.kept_scratch_bytes);
  if (entry.epoch >= device.epochs) entry.epoch = 0;
  if (entry.epoch == 0) runtime.clear(entry.buffer, stream);
  return Lease{std::move(lock), {entry.buffer.data, bytes, entry.buffer.tensor}, ++entry.epoch};
}

}  // namespace lanefold::gpu
