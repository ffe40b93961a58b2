#include "cpu/walker.h"

#include <algorithm>
#include <cstring>

namespace lanefold::cpu {
namespace {

using plan::size_of;

// A plane in which every element is `value`.
template <class T>
Plane constant_plane(const T& value) {
  return {reinterpret_cast<std::byte*>(const_cast<T*>(&value)), 0, 0, true};
}
constexpr boolean kTrue{1};
constexpr Pair<double> kZero{};

}  // namespace

Walker::Walker(const Partition& partition)
    : partition_(partition),
      problem_(partition.problem),
      kernels_(partition.kernels),
      tile_(problem_) {}

Window Walker::window(Operand operand, const Group& group, i64 place) const {
  const plan::Dims& axis = problem_.axis;
  const i64 along = axis.back().stride[operand];
  const i64 across = partition_.across.stride[operand];
  const i64 offset =
      group.offset[operand] + (axis.rank() == 1 ? place * along : axis.offset(place, operand));
  std::byte* data = problem_.data[operand] + offset * size_of(problem_.dtype[operand]);
  return partition_.columns ? Window{data, along, across} : Window{data, across, along};
}

Window Walker::end_window(Operand operand, const Group& group, i64 segment) const {
  const i64 offset = group.offset[operand] + segment * problem_.segment_stride[operand];
  return {problem_.data[operand] + offset * size_of(problem_.dtype[operand]), 0,
          partition_.across.stride[operand]};
}

i64 Walker::place_of(i64 begin, i64 count) const {
  return problem_.reverse ? partition_.length - begin - count : begin;
}

i64 Walker::read(const Group& group, i64 begin, i64 end) {
  i64 count = std::min(end - begin, partition_.tile_length);
  if (problem_.axis.rank() > 1 && !partition_.gathered) {
    const i64 stretch = problem_.axis.back().size;
    count = std::min(count, stretch - begin % stretch);
  }
  // An input that is read ahead has nothing for the last position, so that gets a tile to itself.
  if (problem_.ahead != 0) count = std::clamp<i64>(partition_.length - 1 - begin, 1, count);

  tile_.position = begin;
  tile_.layers = group.layers;
  tile_.rows = partition_.columns ? count : group.lines;
  tile_.width = partition_.columns ? group.lines : count;
  const i64 place = place_of(begin, count);
  for (int k = 0; k < problem_.inputs; ++k) {
    const Operand operand = plan::input_operand(k);
    const i64 first = begin + (problem_.is_ahead(operand) ? 1 : 0);
    tile_.plane[operand] = problem_.has(operand) && first < partition_.length
                               ? input(operand, group, place_of(first, count), count)
                               : constant_plane(kZero);
  }
  if (kernels_.traits & (kMasked | kSegmented)) {
    tile_.plane[kFlags] = problem_.has(kFlags) ? input(kFlags, group, place, count)
                          : problem_.is_scan() ? heads(place, count)
                                               : constant_plane(kTrue);
  }
  return count;
}

Plane Walker::input(Operand operand, const Group& group, i64 place, i64 count) {
  const Window from = window(operand, group, place);
  // A lone row gets the pitch of a dense batch, so that it takes the same path.
  const bool lone = !partition_.columns && partition_.across.size == 1;
  const Plane plane{from.data, lone ? tile_.width : from.row_stride,
                    partition_.layers.stride[operand],
                    from.step == 0 && may_repeat(problem_, operand)};
  if (!partition_.staged[operand]) return plane;

  const bool narrow = partition_.layout == kNarrow;
  const bool gaps = partition_.gathered || (plane.repeats ? narrow : from.step != 1) ||
                    (narrow && from.row_stride != tile_.width);
  if (gaps) return convert(operand, gather(operand, group, place, count), tile_.rows, tile_.width);
  Plane cast = convert(operand, plane, plane.pitch == 0 && !narrow ? 1 : tile_.rows,
                       plane.repeats ? 1 : tile_.width);
  cast.repeats = plane.repeats;
  if (plane.pitch == 0) cast.pitch = 0;
  return cast;
}

Plane Walker::gather(Operand operand, const Group& group, i64 place, i64 count) {
  const int bytes = size_of(problem_.dtype[operand]);
  const plan::Dims& axis = problem_.axis;
  const i64 stretch = axis.back().size;
  const i64 pitch = partition_.columns ? tile_.width : 1;  // between positions in the buffer
  for (i64 done = 0; done < count;) {
    const i64 position = place + done;
    const Window source = window(operand, group, position);
    std::byte* target = buffer(operand) + done * pitch * bytes;
    i64 taken = std::min(count - done, stretch - position % stretch);
    if (group.lines == 1 && taken == stretch && axis.rank() > 1) {
      // A lone line takes many short stretches of the innermost dim in one copy.
      const plan::Dim& next = axis[axis.rank() - 2];
      const i64 stretches =
          std::min((count - done) / stretch, next.size - position / stretch % next.size);
      copy_window({target, stretch, 1},
                  {source.data, next.stride[operand], axis.back().stride[operand]}, stretches,
                  stretch, bytes);
      taken *= stretches;
    } else {
      copy_window({target, tile_.width, 1}, source, partition_.columns ? taken : group.lines,
                  partition_.columns ? group.lines : taken, bytes);
    }
    done += taken;
  }
  return {buffer(operand), tile_.width};
}

// The input is cast twice if the loops hold it wider than `dtype=` asks. The result lies in the
// operand's own buffer, as the next operand may need the spare one.
Plane Walker::convert(Operand operand, Plane plane, i64 rows, i64 width) {
  const Plane home{buffer(operand), width};
  const Plane spare{spare_buffer(), width};
  plan::Dtype dtype = problem_.dtype[operand];
  for (const plan::Dtype next :
       {problem_.casts(operand) ? problem_.element : dtype, kernels_.dtype[operand]}) {
    if (next == dtype) continue;
    const Plane free = plane.data == home.data ? spare : home;
    convert_plane(free, next, plane, dtype, rows, width);
    plane = free;
    dtype = next;
  }
  if (plane.data != spare.data) return plane;
  std::memcpy(home.data, spare.data, rows * width * size_of(dtype));
  return home;
}

// Makes head flags from offsets. In a reverse scan, a segment's head is its last element.
Plane Walker::heads(i64 place, i64 count) {
  std::byte* flags = buffer(kFlags);
  std::memset(flags, 0, count);
  const i64 first = place + (problem_.reverse ? 1 : 0);
  for (i64 k = problem_.first_offset_from(first); k <= problem_.segments; ++k) {
    const i64 head = problem_.offset(k) - first;
    if (head >= count) break;
    flags[head] = std::byte{1};
  }
  return {flags, partition_.columns ? 1 : 0, 0, partition_.columns};
}

Plane Walker::output(Operand operand, Window target) {
  if (partition_.staged[operand]) return {buffer(operand), tile_.width};
  return {target.data, target.row_stride, partition_.layers.stride[operand]};
}

void Walker::deliver(Operand operand, Plane plane, Window target, i64 rows, i64 width) {
  if (!partition_.staged[operand]) return;
  const plan::Dtype dtype = problem_.dtype[operand];
  if (dtype != kernels_.dtype[operand]) {
    // An extreme that is held as int64 has an identity outside the range of its own dtype.
    if (kernels_.dtype[operand] == plan::Dtype::kLong && !(kernels_.laws & kWrapping))
      clamp_to(problem_.element, plane, rows * width);
    const Plane cast =
        target.step == 1 ? Plane{target.data, target.row_stride} : Plane{spare_buffer(), width};
    convert_plane(cast, dtype, plane, kernels_.dtype[operand], rows, width);
    plane = cast;
  }
  if (plane.data != target.data) {
    copy_window(target, {plane.data, plane.pitch, 1}, rows, width, size_of(dtype));
  }
}

void Walker::fold(const Group& group, i64 begin, i64 end, void* states) {
  tile_.plane[kFirst].data = nullptr;
  while (begin < end) {
    begin += read(group, begin, end);
    kernels_.fold[partition_.layout](tile_, states, nullptr);
  }
}

void Walker::scan(const Group& group, i64 begin, i64 end, void* states, const void* carries) {
  while (begin < end) {
    const i64 count = read(group, begin, end);
    const auto target = [&](Operand result) {
      return window(result, group, place_of(begin, count));
    };
    for_each_result([&](Operand result) { tile_.plane[result] = output(result, target(result)); });
    kernels_.fold[partition_.layout](tile_, states, carries);
    for_each_result([&](Operand result) {
      if (partition_.staged[result])
        deliver(result, tile_.plane[result], target(result), tile_.rows, tile_.width);
    });
    begin += count;
  }
}

void Walker::shape_ends(const Group& group) {
  tile_.layers = partition_.one_state_per_line() ? group.lines : group.layers;
  tile_.width = partition_.one_state_per_line() ? 1 : group.lines;
}

Plane Walker::end_plane(Operand operand, Window window) {
  Plane plane = output(operand, window);
  plane.pitch = partition_.staged[operand] ? 1 : window.step;
  if (partition_.one_state_per_line()) plane.layer_pitch = plane.pitch;
  return plane;
}

void Walker::copy_opaque(Operand operand, const Group& group, i64 number, std::byte* states) {
  const i64 lanes = partition_.one_state_per_line() ? 1 : kernels_.lanes;
  const int bytes = kernels_.index_bytes;
  const Window first = end_window(operand, group, number);
  for (i64 layer = 0; layer < group.layers; ++layer) {
    for (i64 line = 0; line < group.lines; line += lanes, states += kernels_.state_bytes) {
      const i64 offset = layer * partition_.layers.stride[operand] + line * first.step;
      // Each row of these two windows is one field.
      Window to{states, kernels_.lanes, 1};
      Window from{first.data + offset * bytes, 1, first.step};
      if (operand == kFinal) std::swap(to, from);
      copy_window(to, from, problem_.state_words, std::min(lanes, group.lines - line), bytes);
    }
  }
}

void Walker::append_opaque(Operand operand, const Group& group, void* states) {
  kernels_.clear(&running(), group.states);
  for (i64 number = 0; number < problem_.segments; ++number) {
    copy_opaque(operand, group, number, running().bytes);
    kernels_.merge(states, &running(), group.states);
  }
}

void Walker::initialise(const Group& group, i64 segment, void* states) {
  if (!problem_.has(kInitial) || problem_.is_opaque(kInitial)) {
    kernels_.clear(states, group.states);
    if (problem_.has(kInitial)) append_opaque(kInitial, group, states);
    return;
  }
  const Window from = end_window(kInitial, group, segment);
  Plane& plane = tile_.plane[kInitial] = end_plane(kInitial, from);
  if (partition_.staged[kInitial]) {
    copy_window({spare_buffer(), 0, 1}, from, 1, group.lines, size_of(problem_.dtype[kInitial]));
    plane.data = convert(kInitial, {spare_buffer(), 0}, 1, group.lines).data;
  }
  shape_ends(group);
  kernels_.initialise(tile_, states);
}

void Walker::finish(const Group& group, i64 segment, void* states) {
  if (problem_.has(kFinal) && problem_.is_opaque(kFinal))
    copy_opaque(kFinal, group, 0, static_cast<std::byte*>(states));
  if (problem_.is_scan() && (!problem_.has(kFinal) || problem_.is_opaque(kFinal))) return;
  const auto for_each_end = [&](auto visit) {
    problem_.is_scan() ? visit(kFinal) : for_each_result(visit);
  };
  shape_ends(group);
  for_each_end([&](Operand result) {
    tile_.plane[result] = end_plane(result, end_window(result, group, segment));
  });
  kernels_.finish(tile_, states);
  for_each_end([&](Operand result) {
    if (partition_.staged[result])
      deliver(result, tile_.plane[result], end_window(result, group, segment), 1, group.lines);
  });
}

}  // namespace lanefold::cpu
