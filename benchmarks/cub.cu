// CUB's device-wide algorithms on float32 rows, for benchmarks/cub.py. With null scratch, each
// only sets `bytes`. Each returns a cudaError_t.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_segmented_reduce.cuh>

namespace {

struct RowStart {
  int length;
  __host__ __device__ int operator()(int row) const { return row * length; }
};

auto row_starts(int length) {
  return thrust::make_transform_iterator(thrust::make_counting_iterator(0), RowStart{length});
}

}  // namespace

extern "C" int cub_cumsum(void* scratch, size_t* bytes, const float* in, float* out, int /*rows*/,
                          int length, cudaStream_t stream) {
  return cub::DeviceScan::InclusiveSum(scratch, *bytes, in, out, length, stream);
}

// From 3.5 on, a floating-point scan can give the same bits on every run.
#if CUB_VERSION >= 300500
#include <cuda/execution>
#include <cuda/memory_resource>

namespace {

// That scan allocates its own scratch. This hands it the caller's, so that no allocation is timed.
struct Scratch {
  void* memory;
  size_t* bytes;

  void* allocate_sync(size_t wanted, size_t /*alignment*/) {
    *bytes = wanted;
    if (memory == nullptr) throw std::bad_alloc();
    return memory;
  }
  void* allocate(cuda::stream_ref, size_t wanted, size_t alignment) {
    return allocate_sync(wanted, alignment);
  }
  void deallocate_sync(void*, size_t, size_t) noexcept {}
  void deallocate(cuda::stream_ref, void*, size_t, size_t) noexcept {}
  bool operator==(const Scratch& other) const { return memory == other.memory; }
  bool operator!=(const Scratch& other) const { return memory != other.memory; }
};

}  // namespace

extern "C" int cub_stable_cumsum(void* scratch, size_t* bytes, const float* in, float* out,
                                 int /*rows*/, int length, cudaStream_t stream) {
  const auto stable = cuda::execution::require(cuda::execution::determinism::run_to_run);
  const cuda::std::execution::prop<cuda::mr::get_memory_resource_t, Scratch> memory{
      {}, {scratch, bytes}};
  const auto environment = cuda::std::execution::env{stable, memory, cuda::stream_ref{stream}};
  // CUB would fall back on its own allocator if it did not accept this one.
  static_assert(
      std::is_same_v<std::decay_t<decltype(cuda::mr::get_memory_resource(environment))>, Scratch>);
  const cudaError_t status = cub::DeviceScan::InclusiveSum(in, out, length, environment);
  return scratch == nullptr && status == cudaErrorMemoryAllocation ? cudaSuccess : status;
}
#endif

#define REDUCTION(name, Algorithm)                                                                \
  extern "C" int name(void* scratch, size_t* bytes, const float* in, float* out, int rows,        \
                      int length, cudaStream_t stream) {                                          \
    if (rows == 1) return cub::DeviceReduce::Algorithm(scratch, *bytes, in, out, length, stream); \
    const auto starts = row_starts(length);                                                       \
    return cub::DeviceSegmentedReduce::Algorithm(scratch, *bytes, in, out, rows, starts,          \
                                                 starts + 1, stream);                             \
  }
REDUCTION(cub_sum, Sum)
REDUCTION(cub_amax, Max)
REDUCTION(cub_amin, Min)
