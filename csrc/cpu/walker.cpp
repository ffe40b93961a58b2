#include "cpu/walker.h"

#include <algorithm>

namespace lanefold::cpu {

using plan::size_of;

Walker::Walker(const Partition& partition)
    : partition_(partition), problem_(partition.problem), kernels_(partition.kernels) {}

Window Walker::window(Operand operand, const Group& group, i64 position) const {
  if (problem_.data[operand] == nullptr) return {};
  const i64 offset = group.offset[operand] + problem_.axis.offsets(position)[operand];
  std::byte* data = problem_.data[operand] + offset * size_of(problem_.dtype[operand]);
  const i64 along = problem_.axis.back().stride[operand];
  const i64 across = partition_.across.stride[operand];
  return problem_.columns ? Window{data, along, across} : Window{data, across, along};
}

i64 Walker::read(Block& block, const Group& group, i64 begin, i64 end) {
  i64 count = std::min(end - begin, partition_.piece);
  if (problem_.axis.rank() > 1 && !partition_.gathered) {
    const i64 run = problem_.axis.back().size;
    count = std::min(count, run - begin % run);
  }
  block.position = begin;
  block.parameter = problem_.parameter;
  block.layers = group.layers;
  block.rows = problem_.columns ? count : group.lines;
  block.width = problem_.columns ? group.lines : count;
  if (partition_.staged[kInput]) {
    block.plane[kInput] = stage_input(block, group, count);
  } else {
    // A lone row passes for one of a dense batch, so that it takes the same path.
    const Window from = window(kInput, group, begin);
    const bool lone = !problem_.columns && partition_.across.size == 1;
    block.plane[kInput] = {from.data, lone ? block.width : from.row_stride,
                           partition_.layers.stride[kInput]};
  }
  return count;
}

Plane Walker::stage_input(const Block& block, const Group& group, i64 count) {
  const int bytes = size_of(problem_.dtype[kInput]);
  const Window from = window(kInput, group, block.position);
  Plane plane{from.data, from.row_stride};
  Plane free{buffer_[kInput].bytes, block.width};

  const bool gaps =
      from.step != 1 || (partition_.layout > kColumns && from.row_stride != block.width);
  if (partition_.gathered || gaps) {
    const plan::Dims& axis = problem_.axis;
    const i64 run = axis.back().size;
    const i64 pitch = problem_.columns ? block.width : 1;  // of a position in the buffer
    for (i64 done = 0; done < count;) {
      const i64 position = block.position + done;
      const Window source = window(kInput, group, position);
      std::byte* target = free.data + done * pitch * bytes;
      i64 taken = std::min(count - done, run - position % run);
      if (group.lines == 1 && taken == run && axis.rank() > 1) {
        // A lone line takes many short runs in one copy.
        const plan::Dim& next = axis[axis.rank() - 2];
        const i64 runs = std::min((count - done) / run, next.size - position / run % next.size);
        copy_window({target, run, 1},
                    {source.data, next.stride[kInput], axis.back().stride[kInput]}, runs, run,
                    bytes);
        taken *= runs;
      } else {
        copy_window({target, block.width, 1}, source, problem_.columns ? taken : group.lines,
                    problem_.columns ? group.lines : taken, bytes);
      }
      done += taken;
    }
    plane = free;
  }

  plan::Dtype dtype = problem_.dtype[kInput];
  for (const plan::Dtype next : {problem_.element, kernels_.dtype[kInput]}) {
    if (next == dtype) continue;
    free.data = plane.data == spare_.bytes ? buffer_[kInput].bytes : spare_.bytes;
    convert_plane(free, next, plane, dtype, block.rows, block.width);
    plane = free;
    dtype = next;
  }
  return plane;
}

template <class Write>
void Walker::deliver(Block& block, const plan::PerOperand<Window>& targets, Write write) {
  for (const Operand result : {kFirst, kSecond}) {
    block.plane[result] = partition_.staged[result]
                              ? Plane{buffer_[result].bytes, block.width}
                              : Plane{targets[result].data, targets[result].row_stride,
                                      partition_.layers.stride[result]};
  }
  write();
  for (const Operand result : {kFirst, kSecond}) {
    if (!partition_.staged[result]) continue;
    const Window& target = targets[result];
    const plan::Dtype dtype = problem_.dtype[result];
    Plane plane = block.plane[result];
    if (dtype != kernels_.dtype[result]) {
      plane = target.step == 1 ? Plane{target.data, target.row_stride}
                               : Plane{spare_.bytes, block.width};
      convert_plane(plane, dtype, block.plane[result], kernels_.dtype[result], block.rows,
                    block.width);
    }
    if (plane.data != target.data) {
      copy_window(target, {plane.data, plane.pitch, 1}, block.rows, block.width, size_of(dtype));
    }
  }
}

void Walker::fold(const Group& group, i64 begin, i64 end, void* states) {
  Block block{};
  while (begin < end) {
    begin += read(block, group, begin, end);
    kernels_.fold[partition_.layout](block, states);
  }
}

void Walker::scan(const Group& group, i64 begin, i64 end, void* states, const void* carries) {
  Block block{};
  while (begin < end) {
    const plan::PerOperand<Window> targets{
        {{}, window(kFirst, group, begin), window(kSecond, group, begin)}};
    begin += read(block, group, begin, end);
    deliver(block, targets, [&] { kernels_.scan[partition_.layout](block, states, carries); });
  }
}

void Walker::finish(const Group& group, const void* states) {
  plan::PerOperand<Window> targets{};
  for (const Operand result : {kFirst, kSecond}) {
    targets[result] = {window(result, group, 0).data, 0, partition_.across.stride[result]};
  }
  Block block{{}, group.layers, 1, group.lines, 0, problem_.parameter};
  deliver(block, targets, [&] { kernels_.finish(block, states, problem_.root); });
}

}  // namespace lanefold::cpu
