// Rotary position embedding of up to three tensors, as in fused_rope_utils.h. Its gradient is the map transposed.
#include "values.h"

namespace virt {
namespace {

// `first` is the input that holds the queries, and `tables` the one that holds the sines.
void Rotate(const Call& call, size_t first, size_t tables, bool transposed) {
  const DenseTensor *sin = call.inputs[tables][0], *cos = call.inputs[tables + 1][0], *ids = call.inputs[tables + 2][0];
  const bool neighbours = call.Attribute<bool>(0), time_major = call.Attribute<bool>(1), given = sin && cos;
  const auto dims = call.In(first).dims();
  // Tables that are narrower than a head leave the rest of it as it is.
  const int64_t length = dims[!time_major], width = dims[3],
                turned = given ? sin->dims()[sin->dims().size() - 1] : width;
  Values sines = given ? Read(*sin) : Values(length * width), cosines = given ? Read(*cos) : sines;
  for (int64_t i = 0; !given && i < length * width; ++i) {
    const double angle = i / width * std::pow(call.Attribute<float>(2), -2. * (i % width / 2) / width);
    sines[i] = std::sin(angle), cosines[i] = std::cos(angle);
  }
  const Values positions = ids ? Read(*ids) : Values();
  for (size_t n = 0; n < 3; ++n) {
    const DenseTensor* tensor = call.inputs[first + n][0];
    if (!tensor) continue;
    const Values x = Read(*tensor);
    Values y = x;
    for (size_t start = 0; start < x.size(); start += width) {
      const int64_t token = start / width / tensor->dims()[2], outer = token / dims[1], inner = token % dims[1];
      const int64_t sample = time_major ? inner : outer, step = time_major ? outer : inner;
      const size_t row = (ids ? positions.at(sample * length + step) : step) * turned;
      for (int64_t i = 0; i < turned; ++i) {
        const int64_t partner = neighbours ? i ^ 1 : (i + turned / 2) % turned;
        const double sine = transposed ? -sines.at(row + partner) : sines.at(row + i);
        y[start + i] = x[start + i] * cosines.at(row + i) + (i < partner ? -sine : sine) * x[start + partner];
      }
    }
    Write(call, n, y, tensor->dims(), tensor->dtype());
  }
}
}  // namespace

void Rotary(Call call) { Rotate(call, 0, 3, false); }
void RotaryGrad(Call call) { Rotate(call, 3, 0, true); }

}  // namespace virt
