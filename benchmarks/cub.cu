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
