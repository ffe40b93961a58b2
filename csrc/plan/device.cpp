#include "plan/device.h"

#include <map>

namespace lanefold::plan {

int& constant(Device& device, std::string_view name) {
#define LF_NAMED(owner, member) \
  {                             \
    #member, &(owner).member    \
  }
  const std::map<std::string_view, int*> constants{
      LF_NAMED(device, stream_blocks),          LF_NAMED(device, resident_threads),
      LF_NAMED(device.grouping, threads),       LF_NAMED(device.grouping, staged_bytes),
      LF_NAMED(device.grouping, row_loads),     LF_NAMED(device.grouping, column_loads),
      LF_NAMED(device.grouping, longest_run),   LF_NAMED(device.grouping, column_bytes),
      LF_NAMED(device.grouping, fanout),        LF_NAMED(device.grouping, least_fanout),
      LF_NAMED(device.grouping, unsplit_trips), LF_NAMED(device.grouping, chunk_trips),
      LF_NAMED(device.grouping, costly_trips),  LF_NAMED(device.grouping, split_blocks)};
#undef LF_NAMED
  return *constants.at(name);
}

}  // namespace lanefold::plan
