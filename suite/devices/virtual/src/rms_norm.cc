// RMS norm, which Paddle fuses under several names. Each normalises as many trailing elements as its scale has.
#include "values.h"

namespace virt {
namespace {

struct Rms {
  Rms(Values given, const DenseTensor* weight, size_t width, double epsilon)
      : x(std::move(given)), scale(weight ? Read(*weight) : Values(width, 1)), inverse(x.size() / width), width(width) {
    for (size_t i = 0; i < x.size(); ++i) inverse[i / width] += x[i] * x[i];
    for (double& each : inverse) each = 1 / std::sqrt(each / width + epsilon);
  }
  Rms(Values given, const DenseTensor& weight, double epsilon)
      : Rms(std::move(given), &weight, weight.numel(), epsilon) {}

  double Normalized(size_t i) const { return x[i] * inverse[i / width]; }

  // The result is the first output, and the reciprocal of each row's root mean square the last.
  void Forward(const Call& call, const DenseTensor* bias = nullptr) const {
    const Values shift = bias ? Read(*bias) : Values(width);
    Values y(x.size());
    for (size_t i = 0; i < y.size(); ++i) y[i] = Normalized(i) * scale[i % width] + shift[i % width];
    WriteAsInferred(call, 0, y);
    WriteAsInferred(call, call.outputs.size() - 1, inverse);
  }

  // The outputs are the gradients of the input, the scale and any bias.
  void Backward(const Call& call) const {
    const Values dy = Read(call.In(call.inputs.size() - 1));
    Values dx(x.size()), dscale(width), dbias(width), along(inverse.size());
    for (size_t i = 0; i < x.size(); ++i) {
      dscale[i % width] += dy[i] * Normalized(i);
      dbias[i % width] += dy[i];
      along[i / width] += dy[i] * scale[i % width] * Normalized(i) / width;
    }
    for (size_t i = 0; i < x.size(); ++i) {
      dx[i] = (dy[i] * scale[i % width] - Normalized(i) * along[i / width]) * inverse[i / width];
    }
    const Values* gradients[] = {&dx, &dscale, &dbias};
    for (size_t n = 0; n < call.outputs.size(); ++n) WriteAsInferred(call, n, *gradients[n]);
  }

  Values x, scale, inverse;
  const size_t width;
};

Rms OfShape(const Call& call) {
  const size_t width = product(common::make_ddim(call.Attribute<std::vector<int64_t>>(0)));
  return Rms(Read(call.In(0)), call.inputs[1][0], width, call.Attribute<double>(1));
}

// The input is first added to a bias and a residual.
Rms OfSum(const Call& call) {
  if (call.Attribute<float>(2) > 0) Fail("The virtual device lacks a norm that quantises.");
  Values sum = Read(call.In(0));
  for (const auto* term : {call.inputs[1][0], call.inputs[2][0]}) {
    const Values added = term ? Read(*term) : Values{0};
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += added[i % added.size()];
  }
  return Rms(std::move(sum), call.In(3), call.Attribute<float>(0));
}
}  // namespace

void FusedRmsNorm(Call call) { Rms(Read(call.In(0)), call.In(1), call.Attribute<float>(0)).Forward(call); }
void FusedRmsNormGrad(Call call) { Rms(Read(call.In(0)), call.In(1), call.Attribute<float>(0)).Backward(call); }
void RmsNorm(Call call) { OfShape(call).Forward(call); }
void RmsNormGrad(Call call) { OfShape(call).Backward(call); }

void ResidualRmsNorm(Call call) {
  const Rms norm = OfSum(call);
  norm.Forward(call, call.inputs[4][0]);
  if (call.inputs[2][0]) Write(call, 1, norm.x, call.In(0).dims(), call.In(0).dtype());
}

void ResidualRmsNormGrad(Call call) {
  if (call.inputs[2][0]) Fail("The virtual device lacks the gradient of a norm's residual.");
  OfSum(call).Backward(call);
}

}  // namespace virt
