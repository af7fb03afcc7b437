// Tensor parallelism's kernels, for the types that Paddle's own kernels for custom devices leave out.
#include "collectives.h"
#include "values.h"

namespace virt {
namespace {

// Where an element of a rank's slice lies in the whole tensor, which is cut along its last axis.
size_t InWhole(size_t element, size_t width, const Call& call) {
  const size_t rank = call.Attribute<int>(0), ranks = call.Attribute<int>(1);
  return (element / width * ranks + rank) * width + element % width;
}

// Calls `visit` with the positions of each element that is looked up: in the output, and in this rank's rows.
template <class Visitor>
void ForOwnRows(const Call& call, Visitor visit) {
  const int64_t rows = call.In(0).dims()[0], width = call.In(0).dims()[1];
  const Values ids = Read(call.In(1));
  for (size_t n = 0; n < ids.size(); ++n) {
    const int64_t row = ids[n] - call.Attribute<int64_t>(0);
    for (int64_t i = 0; 0 <= row && row < rows && i < width; ++i) visit(n * width + i, row * width + i);
  }
}
}  // namespace

void Identity(Call call) { Write(call, 0, Read(call.In(0)), call.In(0).dims(), call.In(0).dtype()); }

void SumOverRanks(Call call) {
  Values sums = Read(call.In(0));
  AllReduce(GroupOf(call), sums, SUM);
  Write(call, 0, sums, call.In(0).dims(), call.In(0).dtype());
}

void TakeSlice(Call call) {
  const Values whole = Read(call.In(0));
  phi::DDim dims = call.In(0).dims();
  const size_t width = dims[dims.size() - 1] /= call.Attribute<int>(1);
  Values slice(common::product(dims));
  for (size_t i = 0; i < slice.size(); ++i) slice[i] = whole[InWhole(i, width, call)];
  Write(call, 0, slice, dims, call.In(0).dtype());
}

void JoinSlices(Call call) {
  const Values slice = Read(call.In(0));
  phi::DDim dims = call.In(0).dims();
  const size_t width = dims[dims.size() - 1];
  dims[dims.size() - 1] *= call.Attribute<int>(1);
  Values whole(common::product(dims));
  for (size_t i = 0; i < slice.size(); ++i) whole[InWhole(i, width, call)] = slice[i];
  AllReduce(GroupOf(call), whole, SUM);
  Write(call, 0, whole, dims, call.In(0).dtype());
}

void LookUp(Call call) {
  const Values table = Read(call.In(0));
  Values found(call.Out(0)->numel());
  ForOwnRows(call, [&](size_t out, size_t in) { found[out] = table[in]; });
  Write(call, 0, found, call.Out(0)->dims(), call.In(0).dtype());
}

void LookUpGrad(Call call) {
  const Values upstream = Read(call.In(2));
  Values grad(call.In(0).numel());
  ForOwnRows(call, [&](size_t out, size_t in) { grad[in] += upstream[out]; });
  Write(call, 0, grad, call.In(0).dims(), call.In(0).dtype());
}

}  // namespace virt
