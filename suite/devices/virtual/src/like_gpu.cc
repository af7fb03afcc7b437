// Where a GPU's kernels differ from the CPU's. switches.py lists the switches.
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <random>
#include <set>

#include "values.h"

namespace virt {
namespace {

// They add with atomics whatever Paddle's flags say, and are linear in their last input.
const std::set<std::string> kAtomic = {
    "bicubic_interp_grad", "bilinear_interp_grad", "gather_grad",         "gather_nd_grad", "grid_sample_grad",
    "index_sample_grad",   "index_select_grad",    "nearest_interp_grad", "roi_align_grad", "take_along_axis_grad"};

DenseTensor Holding(const Call& call, const Values& values, const DenseTensor& like) {
  DenseTensor made;
  Write({call.context, {}, {}, {{&made}}}, 0, values, like.dims(), like.dtype());
  return made;
}

// Adds up a random half of the terms, then the other half, and then the two.
void InAnotherOrder(const Body& body, Call call) {
  const DenseTensor& upstream = *call.inputs.back()[0];
  if (upstream.dtype() != DataType::FLOAT32 && upstream.dtype() != DataType::FLOAT64) return body(call);
  std::minstd_rand chance(std::random_device{}());
  Values some = Read(upstream), others(some.size());
  for (size_t i = 0; i < some.size(); ++i) {
    if (chance() >> 16 & 1) std::swap(some[i], others[i]);
  }
  std::vector<Values> sums(call.outputs.size());
  for (const DenseTensor& half : {Holding(call, some, upstream), Holding(call, others, upstream)}) {
    call.inputs.back() = {&half};
    body(call);
    for (size_t n = 0; n < sums.size(); ++n) {
      const Values part = call.Out(n) ? Read(*call.Out(n)) : Values();
      sums[n].resize(part.size());
      for (size_t i = 0; i < part.size(); ++i) sums[n][i] += part[i];
    }
  }
  for (size_t n = 0; n < sums.size(); ++n) WriteAsInferred(call, n, sums[n]);
}

// cuDNN's running variance is the unbiased one.
void UnbiasedBatchNorm(const Body& body, Call call) {
  const Values before = Read(call.In(2));
  body(call);
  const bool evaluating = (call.Attribute<bool>(0) && !call.Attribute<bool>(5)) || call.Attribute<bool>(4);
  const double samples = call.In(0).numel() / before.size(), momentum = call.Attribute<float>(1);
  if (evaluating || samples < 2) return;
  Values after = Read(*call.Out(2));
  for (size_t c = 0; c < after.size(); ++c) after[c] += (after[c] - momentum * before[c]) / (samples - 1);
  WriteAsInferred(call, 2, after);
}

// cuDNN draws its dropout from a seed, and one is taken even if there is no dropout.
void SeededRnn(const Body& body, Call call) {
  constexpr size_t kSeed = 6, kTesting = 7;
  if (!call.Attribute<bool>(kTesting) && !call.Attribute<int>(kSeed)) {
    call.attributes[kSeed] = static_cast<int>(call.context->GetGenerator()->Random64());
  }
  body(call);
}

// A GPU multiplies the weights by 1 - rate * decay, where the CPU subtracts.
void MultiplyingAdamW(const Body& body, Call call) {
  auto number = [&](size_t n) {
    const auto* narrow = paddle::get_if<float>(&call.attributes[n]);
    return narrow ? *narrow : call.Attribute<double>(n);
  };
  const DenseTensor *weights = call.inputs[0][0], *skip = call.inputs.back()[0];
  if (!call.Attribute<bool>(5) || (skip && *skip->data<bool>())) return body(call);
  const double factor = 1 - Read(call.In(2))[0] * number(3) * number(4);
  Values values = Read(*weights);
  for (double& value : values) value *= weights->dtype() == DataType::FLOAT32 ? static_cast<float>(factor) : factor;
  const DenseTensor decayed = Holding(call, values, *weights);
  call.inputs[0] = {&decayed}, call.attributes[5] = false;
  body(call);
}

Body Switchable(const char* name, void (*instead)(const Body&, Call), Body body) {
  return [=](Call call) { SwitchedOn(name) ? instead(body, std::move(call)) : body(std::move(call)); };
}
}  // namespace

bool SwitchedOn(const std::string& name) {
  const char* given = std::getenv("VIRTUAL_LIKE_GPU");
  const std::string list = "," + std::string(given ? given : "") + ",";
  return list.find(",all,") != list.npos || list.find("," + name + ",") != list.npos;
}

Body LikeGpu(const std::string& name, Body body) {
  if (kAtomic.count(name)) return Switchable("atomics", InAnotherOrder, body);
  if (name == "batch_norm") return Switchable("cudnn", UnbiasedBatchNorm, body);
  if (name == "rnn") return Switchable("cudnn", SeededRnn, body);
  if (name == "adamw") return Switchable("adamw", MultiplyingAdamW, body);
  return body;
}

void RefuseIfForked() {
  static std::atomic<bool> forked = false;
  [[maybe_unused]] static const int from_first_use = pthread_atfork(nullptr, nullptr, [] { forked = true; });
  if (forked) Fail("As with a GPU, a forked process cannot use the device that its parent has used.");
}

}  // namespace virt
