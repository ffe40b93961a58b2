// A fused layer norm, with one block for each row. It reads a row twice and writes it once.
//
//   nvcc -c -I "$(python -c 'import lanefold; print(lanefold.include_dir())')" layer_norm.cu
#include <lanefold.h>

constexpr int kThreads = 96;
using Moments = lanefold::monoids::Welford<float>;
using Rows = lanefold::Block<Moments, kThreads>;

extern "C" __global__ void __launch_bounds__(kThreads)
    layer_norm(const float* x, float* y, float* means, float* scales, const float* weight,
               const float* bias, int columns, float epsilon) {
  __shared__ Rows::Shared shared;
  const int tid = static_cast<int>(threadIdx.x);
  x += static_cast<long>(blockIdx.x) * columns;
  y += static_cast<long>(blockIdx.x) * columns;

  // Moments commute, so neighbouring threads can take neighbouring columns.
  lanefold::Array<Moments::State, 1> mine{{Moments::identity()}};
  for (int k = tid; k < columns; k += kThreads) {
    mine.at[0] = Moments::combine(mine.at[0], lanefold::lift<Moments>(x[k]));
  }
  const auto moments =
      lanefold::finish<Moments>(Rows::reduce(mine, shared, tid), static_cast<float>(columns));
  const float mean = moments.second;
  const float scale = 1 / lanefold::square_root(moments.first + epsilon);

  for (int k = tid; k < columns; k += kThreads) y[k] = (x[k] - mean) * scale * weight[k] + bias[k];
  if (tid == 0) {
    means[blockIdx.x] = mean;
    scales[blockIdx.x] = scale;
  }
}
