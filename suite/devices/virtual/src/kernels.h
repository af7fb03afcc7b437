// A call passes through these steps, each in the file of its name:
//
//   Paddle -> entry (one form for all signatures) -> accesses (races) -> host (CPU views of the tensors)
//          -> widen (half precision) -> body
//
// There the body is one of Paddle's CPU kernels. The few kernels that the CPU lacks follow accesses directly.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_factory.h"

namespace virt {
using phi::DataType;
using phi::DenseTensor;

inline constexpr char kDeviceName[] = "virtual";

// An eager operator that meets any other kind of exception aborts the process.
[[noreturn]] inline void Fail(const std::string& text) { PADDLE_THROW(common::errors::PreconditionNotMet("%s", text)); }

// The arguments of any kernel. Each tensor argument is a list, and one that is absent is {nullptr}.
struct Call {
  phi::DeviceContext* context;
  std::vector<std::vector<const DenseTensor*>> inputs{};
  std::vector<phi::Attribute> attributes{};
  std::vector<std::vector<DenseTensor*>> outputs{};

  const DenseTensor& In(size_t n) const { return *inputs.at(n).at(0); }
  DenseTensor* Out(size_t n) const { return outputs.at(n).at(0); }
  template <class T>
  const T& Attribute(size_t n) const {
    return paddle::get<T>(attributes.at(n));
  }
};
using Body = std::function<void(Call)>;

// entry.cc: between Paddle's kernels and bodies.
bool CanEnter(const phi::KernelArgsDef& signature);
phi::Kernel AsKernel(const std::string& name, const phi::KernelArgsDef& signature, Body body);
Body AsBody(const phi::Kernel& kernel);

// accesses.cc
Body OnStream(const std::string& name, Body body);

// host.cc
Body OnHost(Body body);

// widen.cc
inline bool IsHalf(DataType type) { return type == DataType::FLOAT16 || type == DataType::BFLOAT16; }
Body Widened(const std::string& name, DataType type, Body body);

// like_gpu.cc
bool SwitchedOn(const std::string& name);
Body LikeGpu(const std::string& name, Body body);
void RefuseIfForked();

// The device's own kernels. Their arguments are in the order of Paddle's headers.
void SyncBatchNorm(Call call);
void SyncBatchNormGrad(Call call);
void Identity(Call call);
void SumOverRanks(Call call);
void TakeSlice(Call call);
void JoinSlices(Call call);
void LookUp(Call call);
void LookUpGrad(Call call);
void ParallelCrossEntropy(Call call);
void ParallelCrossEntropyGrad(Call call);
void FlashAttention(Call call);
void FlashAttentionGrad(Call call);
void FlashMask(Call call);
void FlashMaskGrad(Call call);
void EfficientAttention(Call call);
void EfficientAttentionGrad(Call call);
void CausalSoftmax(Call call);
void CausalSoftmaxGrad(Call call);
void FusedRmsNorm(Call call);
void FusedRmsNormGrad(Call call);
void RmsNorm(Call call);
void RmsNormGrad(Call call);
void ResidualRmsNorm(Call call);
void ResidualRmsNormGrad(Call call);
void Rotary(Call call);
void RotaryGrad(Call call);

// registry.cc
void RegisterKernels();

}  // namespace virt
