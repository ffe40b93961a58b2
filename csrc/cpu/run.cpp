// The CPU's schedules. A thread streams whole groups, or the threads split each group's chunks.
// Both fold the totals of chunks from left to right, so both give the same bits.
#include "cpu/run.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/host.h"
#include "cpu/walker.h"

namespace lanefold::cpu {
namespace {

// Calls `task(walker, index)` for every index below `count`.
template <class Task>
void for_each_task(const Partition& partition, i64 count, Task task) {
  const auto work = [&](i64 begin, i64 end) {
    Walker walker(partition);
    for (i64 index = begin; index < end; ++index) task(walker, index);
  };
  if (partition.threads == 1 || count == 1) return work(0, count);
  parallel_for(count, partition.threads, std::cref(work));
}

i64 chunk_start(const Partition& partition, i64 chunk) {
  return std::min(chunk * partition.chunk, partition.length);
}

void fold_chunk(const Partition& partition, Walker& walker, const Group& group, i64 chunk,
                void* total) {
  partition.kernels.clear(total, group.states);
  walker.fold(group, chunk_start(partition, chunk), chunk_start(partition, chunk + 1), total);
}

// The totals of every group's first `chunks` chunks.
class ChunkTotals {
 public:
  ChunkTotals(const Partition& partition, i64 chunks)
      : partition_(partition),
        chunks_(chunks),
        bytes_(partition.group(0).states * partition.kernels.state_bytes),
        scratch_(partition.groups * chunks * bytes_) {
    for_each_task(partition, partition.groups * chunks, [&](Walker& walker, i64 task) {
      // Neighbouring groups of columns share pages, so they stay on one thread.
      const i64 group = partition.problem.columns ? task % partition.groups : task / chunks;
      const i64 chunk = partition.problem.columns ? task / partition.groups : task % chunks;
      GroupStates total;
      fold_chunk(partition, walker, partition.group(group), chunk, &total);
      std::memcpy(at(group, chunk), &total, bytes_);
    });
  }

  // The total of a group's first `count` chunks, one at least.
  void sum(i64 group, i64 count, void* total) const {
    const i64 states = partition_.group(group).states;
    std::memcpy(total, at(group, 0), bytes_);
    for (i64 chunk = 1; chunk < count; ++chunk) {
      partition_.kernels.merge(total, at(group, chunk), states);
    }
  }

 private:
  std::byte* at(i64 group, i64 chunk) const {
    return scratch_.data() + (group * chunks_ + chunk) * bytes_;
  }

  const Partition& partition_;
  i64 chunks_;
  i64 bytes_;
  Scratch scratch_;
};

void stream_reduce(const Partition& partition) {
  for_each_task(partition, partition.groups, [&](Walker& walker, i64 index) {
    const Group group = partition.group(index);
    GroupStates total;
    GroupStates next;
    fold_chunk(partition, walker, group, 0, &total);
    for (i64 chunk = 1; chunk < partition.chunks; ++chunk) {
      fold_chunk(partition, walker, group, chunk, &next);
      partition.kernels.merge(&total, &next, group.states);
    }
    walker.finish(group, &total);
  });
}

void split_reduce(const Partition& partition) {
  const ChunkTotals totals(partition, partition.chunks);
  for_each_task(partition, partition.groups, [&](Walker& walker, i64 index) {
    GroupStates total;
    totals.sum(index, partition.chunks, &total);
    walker.finish(partition.group(index), &total);
  });
}

// Scans the chunks in [first, last). Unless `first` is 0, `carry` is the total of those before.
void scan_chunks(const Partition& partition, Walker& walker, const Group& group, i64 first,
                 i64 last, GroupStates& carry) {
  const Kernels& kernels = partition.kernels;
  if (!partition.problem.columns && partition.chunks == 1 && partition.length <= partition.piece) {
    return walker.scan(group, 0, partition.length, nullptr, nullptr);
  }
  if (first == 0) {
    kernels.clear(&carry, group.states);
    walker.scan(group, 0, chunk_start(partition, ++first), &carry, nullptr);
  }
  if (kernels.laws & kExact) {
    return walker.scan(group, chunk_start(partition, first), chunk_start(partition, last), &carry,
                       nullptr);
  }
  GroupStates running;
  for (i64 chunk = first; chunk < last; ++chunk) {
    kernels.clear(&running, group.states);
    walker.scan(group, chunk_start(partition, chunk), chunk_start(partition, chunk + 1), &running,
                &carry);
    kernels.merge(&carry, &running, group.states);
  }
}

void stream_scan(const Partition& partition) {
  for_each_task(partition, partition.groups, [&](Walker& walker, i64 index) {
    GroupStates carry;
    scan_chunks(partition, walker, partition.group(index), 0, partition.chunks, carry);
  });
}

void split_scan(const Partition& partition) {
  const i64 even = partition.threads / std::gcd<i64>(partition.threads, partition.groups);
  const i64 parts = std::min(even, partition.chunks);
  const auto part_start = [&](i64 part) { return part * partition.chunks / parts; };
  const ChunkTotals totals(partition, part_start(parts - 1));
  for_each_task(partition, partition.groups * parts, [&](Walker& walker, i64 task) {
    const i64 group = task / parts;
    const i64 part = task % parts;
    GroupStates carry;
    if (part > 0) totals.sum(group, part_start(part), &carry);
    scan_chunks(partition, walker, partition.group(group), part_start(part), part_start(part + 1),
                carry);
  });
}

}  // namespace

void run(const plan::Problem& problem) {
  const Partition partition(problem);
  if (plan::job_of(problem.fold) == plan::Job::kScan) {
    partition.split ? split_scan(partition) : stream_scan(partition);
  } else {
    partition.split ? split_reduce(partition) : stream_reduce(partition);
  }
}

}  // namespace lanefold::cpu
