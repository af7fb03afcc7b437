// As Paddle's GPU kernel: statistics are shared over the default group, and every rank weighs the same, however many
// samples it has. With no group, the statistics are the rank's own.
#include "paddle/phi/core/distributed/collective/process_group.h"
#include "values.h"

namespace virt {
namespace {

struct Channels {
  Channels(const phi::DDim& dims, const std::string& layout) {
    const int axis = layout.back() == 'C' ? dims.size() - 1 : 1;
    count = dims[axis];
    for (int later = axis + 1; later < dims.size(); ++later) stride *= dims[later];
  }
  size_t Of(size_t element) const { return element / stride % count; }

  size_t count, stride = 1;
};

void AverageOverRanks(const Call& call, Values& values) {
  auto* world = phi::distributed::ProcessGroupMapFromGid::getInstance()->get(0);
  if (!world) return;
  DenseTensor sums;
  sums.Resize({static_cast<int64_t>(values.size())});
  std::copy(values.begin(), values.end(), call.context->Alloc<double>(&sums));
  world->AllReduce(&sums, sums, {}, /*sync_op=*/true, /*use_calc_stream=*/true);
  values = Read(sums);
  for (double& value : values) value /= world->GetSize();
}
}  // namespace

void SyncBatchNorm(Call call) {
  const DenseTensor& input = call.In(0);
  const Values x = Read(input), scale = Read(call.In(3)), bias = Read(call.In(4));
  Values mean = Read(call.In(1)), variance = Read(call.In(2));
  const double momentum = call.Attribute<float>(1), epsilon = call.Attribute<float>(2);
  const Channels channels(input.dims(), call.Attribute<std::string>(3));
  const size_t count = channels.count;
  const auto dims = call.In(1).dims();
  const auto type = call.In(1).dtype();

  const bool evaluating = call.Attribute<bool>(0) && !call.Attribute<bool>(5);
  if (!evaluating) {
    Values moments(2 * count), running_mean = mean, running_variance = variance;
    for (size_t i = 0; i < x.size(); ++i) {
      moments[channels.Of(i)] += x[i];
      moments[channels.Of(i) + count] += x[i] * x[i];
    }
    for (double& moment : moments) moment /= x.size() / count;
    AverageOverRanks(call, moments);
    for (size_t c = 0; c < count; ++c) {
      mean[c] = moments[c];
      variance[c] = std::max(moments[c + count] - mean[c] * mean[c], 0.);
      running_mean[c] = momentum * running_mean[c] + (1 - momentum) * mean[c];
      running_variance[c] = momentum * running_variance[c] + (1 - momentum) * variance[c];
    }
    Write(call, 1, running_mean, dims, type);
    Write(call, 2, running_variance, dims, type);
  }

  Values inverse_deviation(count), y(x.size());
  for (size_t c = 0; c < count; ++c) inverse_deviation[c] = 1 / std::sqrt(variance[c] + epsilon);
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t c = channels.Of(i);
    y[i] = (x[i] - mean[c]) * inverse_deviation[c] * scale[c] + bias[c];
  }
  Write(call, 0, y, input.dims(), input.dtype());
  Write(call, 3, mean, dims, type);
  Write(call, 4, inverse_deviation, dims, type);
}

void SyncBatchNormGrad(Call call) {
  const DenseTensor &input = call.In(0), &weight = call.In(1);
  const Values x = Read(input), scale = Read(weight), mean = Read(call.In(3)), inverse_deviation = Read(call.In(4));
  const Values dy = Read(call.In(6));
  const Channels channels(input.dims(), call.Attribute<std::string>(2));
  const size_t count = channels.count;
  auto normalized = [&](size_t i, size_t c) { return (x[i] - mean[c]) * inverse_deviation[c]; };

  Values sums(2 * count), dx(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t c = channels.Of(i);
    sums[c] += dy[i] * normalized(i, c);
    sums[c + count] += dy[i];
  }
  // The weights' gradients are the rank's own: data parallelism averages them later.
  Write(call, 1, {sums.begin(), sums.begin() + count}, weight.dims(), weight.dtype());
  Write(call, 2, {sums.begin() + count, sums.end()}, weight.dims(), weight.dtype());

  const bool evaluating = call.Attribute<bool>(3) && !call.Attribute<bool>(5);
  evaluating ? sums.assign(2 * count, 0) : AverageOverRanks(call, sums);
  const double samples = x.size() / count;
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t c = channels.Of(i);
    dx[i] = (dy[i] - (sums[c + count] + sums[c] * normalized(i, c)) / samples) * scale[c] * inverse_deviation[c];
  }
  Write(call, 0, dx, input.dims(), input.dtype());
}

}  // namespace virt
