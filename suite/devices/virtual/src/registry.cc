// Gives the device a kernel for each of the CPU's, and for half precision wherever the CPU has float32.
#include <map>
#include <set>

#include "kernels.h"

namespace virt {
namespace {
using phi::Backend;
constexpr auto kAnyLayout = phi::DataLayout::ALL_LAYOUT;
constexpr DataType kHalves[] = {DataType::FLOAT16, DataType::BFLOAT16};
constexpr DataType kFloats[] = {DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32, DataType::FLOAT64};

// These share memory, follow strides or read bits, which a wide copy would not keep.
const std::set<std::string> kNeverWidened = {
    "coalesce_tensor", "contiguous", "depend",       "load",       "load_combine", "nextafter",  "save",
    "save_combine",    "set",        "share_buffer", "share_data", "strided_copy", "view_dtype", "view_shape"};

// On the CPU these leave their results on the host, use Gloo, or only refuse to run.
const std::set<std::string> kNeverAdopted = {"all_gather",
                                             "all_reduce",
                                             "all_to_all",
                                             "barrier",
                                             "broadcast",
                                             "c_allreduce_max",
                                             "c_allreduce_min",
                                             "c_allreduce_prod",
                                             "c_allreduce_sum",
                                             "c_broadcast",
                                             "c_concat",
                                             "c_identity",
                                             "c_split",
                                             "feed",
                                             "fetch",
                                             "memcpy",
                                             "memcpy_d2h",
                                             "memcpy_h2d",
                                             "mp_allreduce_sum",
                                             "p_recv",
                                             "p_send",
                                             "reduce",
                                             "reduce_scatter"};

Backend Device() { return paddle::experimental::StringToBackend(kDeviceName); }

phi::KernelArgsDef OnDevice(phi::KernelArgsDef signature, DataType from, DataType to) {
  auto move = [&](phi::TensorArgDef& argument) {
    if (argument.backend == Backend::CPU || argument.backend == Backend::CUSTOM) argument.backend = Device();
    if (argument.dtype == from) argument.dtype = to;
  };
  for (auto& argument : signature.input_defs()) move(argument);
  for (auto& argument : signature.output_defs()) move(argument);
  return signature;
}

// By the type that each serves: the CPU kernel's own type, and the kernel.
std::map<DataType, std::pair<DataType, phi::Kernel>> Sources(const std::string& name,
                                                             const phi::KernelKeyMap& kernels) {
  std::map<DataType, std::pair<DataType, phi::Kernel>> sources;
  for (auto& [key, kernel] : kernels) {
    const bool plain = kernel.GetKernelRegisteredType() == phi::KernelRegisteredType::FUNCTION;
    if (plain && key.backend() == Backend::CPU && key.layout() == kAnyLayout) {
      sources[key.dtype()] = {key.dtype(), kernel};
    }
  }
  if (sources.count(DataType::FLOAT32) && !kNeverWidened.count(name)) {
    for (DataType half : kHalves) sources[half] = sources[DataType::FLOAT32];
  }
  // The CPU's kernel is right in float32 alone.
  if (name == "index_elementwise_put_with_tensor_grad") sources.erase(DataType::FLOAT64);
  // Paddle has some kernels for every custom device. They are under test, and stay.
  for (auto& [key, kernel] : kernels) {
    if (key.backend() == Backend::CUSTOM && key.layout() == kAnyLayout) sources.erase(key.dtype());
  }
  return sources;
}

void Adopt(const std::string& name, phi::KernelKeyMap& kernels) {
  for (auto& [type, source] : Sources(name, kernels)) {
    auto& [cpu_type, cpu] = source;
    if (!CanEnter(cpu.args_def())) continue;
    // A float32 kernel may be given half precision too, as when a gradient is added to `main_grad`.
    const bool widens = !kNeverWidened.count(name) && (cpu_type == DataType::FLOAT32 || name == "cast");
    const Body plain = LikeGpu(name, AsBody(cpu)), body = widens ? Widened(name, type, plain) : plain;
    phi::Kernel& kernel = kernels[{Device(), kAnyLayout, type}];
    kernel = AsKernel(name, OnDevice(cpu.args_def(), cpu_type, type), OnHost(body));
    // Or Paddle would round the learning rate to `type`.
    if (name == "sgd") kernel.InputAt(1).dtype = cpu_type;
    kernel.get_kerneltype_forvar_fn_ = cpu.get_kerneltype_forvar_fn_;
  }
}

// Adds the types that one of Paddle's kernels for custom devices lacks.
void Complete(const std::string& name, Body body) {
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  const auto single = kernels.find({Backend::CUSTOM, kAnyLayout, DataType::FLOAT32});
  if (single == kernels.end()) return;
  const phi::KernelArgsDef signature = single->second.args_def();
  for (DataType type : kFloats) {
    if (kernels.count({Backend::CUSTOM, kAnyLayout, type})) continue;
    kernels[{Device(), kAnyLayout, type}] = AsKernel(name, OnDevice(signature, DataType::FLOAT32, type), body);
  }
}

// `inputs` has a T for each tensor, and a ? for each that is optional.
void Define(const std::string& name, Body body, const std::string& inputs,
            const std::vector<phi::AttributeType>& attributes, int outputs, bool in_float64 = true) {
  for (DataType type : kFloats) {
    if (type == DataType::FLOAT64 && !in_float64) continue;
    phi::KernelArgsDef signature;
    for (char kind : inputs) {
      const auto& id = kind == '?' ? typeid(paddle::optional<DenseTensor>) : typeid(DenseTensor);
      signature.AppendInput(Device(), kAnyLayout, type, id);
    }
    for (auto attribute : attributes) signature.AppendAttribute(attribute);
    for (int n = 0; n < outputs; ++n) signature.AppendOutput(Device(), kAnyLayout, type, typeid(DenseTensor*));
    phi::KernelFactory::Instance().kernels()[name][{Device(), kAnyLayout, type}] = AsKernel(name, signature, body);
  }
}

// What toolkits call unasked, and only a GPU has. No GPU has attention in float64.
void DefineFused() {
  using A = phi::AttributeType;
  const std::vector<A> flash = {A::FLOAT32, A::BOOL, A::BOOL, A::BOOL, A::STRING};
  Define("flash_attn", FlashAttention, "TTT??", flash, 4, false);
  Define("flash_attn_grad", FlashAttentionGrad, "TTTTTT?T", {A::FLOAT32, A::BOOL}, 3, false);
  Define("flashmask_attention", FlashMask, "TTTT?", flash, 4, false);
  Define("flashmask_attention_grad", FlashMaskGrad, "TTTTTTTT", {A::FLOAT32, A::BOOL}, 3, false);
  Define("memory_efficient_attention", EfficientAttention, "TTT?????",
         {A::SCALAR, A::SCALAR, A::BOOL, A::FLOAT64, A::FLOAT32, A::BOOL}, 3, false);
  Define("memory_efficient_attention_grad", EfficientAttentionGrad, "TTT???TTTT",
         {A::SCALAR, A::SCALAR, A::BOOL, A::FLOAT64, A::FLOAT32}, 4, false);
  Define("fused_softmax_mask_upper_triangle", CausalSoftmax, "T", {}, 1);
  Define("fused_softmax_mask_upper_triangle_grad", CausalSoftmaxGrad, "TT", {}, 1);
  for (const std::string name : {"fused_rms_norm_ext", "fast_rms_norm"}) {
    Define(name, FusedRmsNorm, "TT", {A::FLOAT32}, 2);
    Define(name + "_grad", FusedRmsNormGrad, "TTTT", {A::FLOAT32}, 2);
  }
  Define("rms_norm", RmsNorm, "T?", {A::INT64S, A::FLOAT64}, 2);
  Define("rms_norm_grad", RmsNormGrad, "T?TT", {A::INT64S, A::FLOAT64}, 2);
  Define("fused_rms_norm_quant", ResidualRmsNorm, "T??T?",
         {A::FLOAT32, A::INT32, A::FLOAT32, A::INT32, A::FLOAT32, A::FLOAT32}, 3);
  Define("fused_rms_norm_quant_grad", ResidualRmsNormGrad, "T??T?TT", {A::FLOAT32, A::INT32, A::FLOAT32}, 3);
  Define("fused_rotary_position_embedding", Rotary, "T?????", {A::BOOL, A::BOOL, A::FLOAT32}, 3);
  Define("fused_rotary_position_embedding_grad", RotaryGrad, "???T??", {A::BOOL, A::BOOL, A::FLOAT32}, 3);
}
}  // namespace

void RegisterKernels() {
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    if (!kNeverAdopted.count(name)) Adopt(name, kernels);
  }
  Complete("c_identity", Identity);
  Complete("mp_allreduce_sum", SumOverRanks);
  Complete("c_concat", JoinSlices);
  Complete("c_embedding", LookUp);
  Complete("c_embedding_grad", LookUpGrad);  // the CPU's is wrong in float64
  using A = phi::AttributeType;
  Define("sync_batch_norm", SyncBatchNorm, "TTTTT", {A::BOOL, A::FLOAT32, A::FLOAT32, A::STRING, A::BOOL, A::BOOL}, 6);
  Define("sync_batch_norm_grad", SyncBatchNormGrad, "TTTTT?T",
         {A::FLOAT32, A::FLOAT32, A::STRING, A::BOOL, A::BOOL, A::BOOL}, 3);
  Define("c_split", TakeSlice, "T", {A::INT32, A::INT32, A::BOOL}, 1);  // in 3.0, Paddle's takes the wrong arguments
  Define("c_softmax_with_cross_entropy", ParallelCrossEntropy, "TT", {A::INT64, A::INT32, A::INT32}, 2);
  Define("c_softmax_with_cross_entropy_grad", ParallelCrossEntropyGrad, "TTT", {A::INT64, A::INT32, A::INT32}, 1);
  DefineFused();
}

}  // namespace virt
