// Half precision as a GPU's kernels do it: widen the inputs, compute in float32, and round the outputs.
#include <algorithm>
#include <map>
#include <set>

#include "half.h"
#include "kernels.h"

namespace virt {
namespace {

// Their first input and output are the weights, and their last output the master weights, which they update in place.
const std::set<std::string> kOptimizers = {
    "adadelta", "adagrad", "adam",    "adamax",      "adamw",           "asgd",  "lamb", "momentum",
    "nadam",    "radam",   "rmsprop", "merged_adam", "merged_momentum", "rprop", "sgd"};

template <class From, class To>
void Convert(const void* from, void* to, int64_t count) {
  const auto* first = static_cast<const From*>(from);
  std::transform(first, first + count, static_cast<To*>(to), [](From value) { return To(value); });
}

// An output has its new shape already, which the memory that it holds may not fit.
bool HoldsValues(const DenseTensor& tensor) {
  return tensor.Holder() && tensor.numel() > 0 &&
         tensor.Holder()->size() >= tensor.meta().offset + tensor.numel() * phi::SizeOf(tensor.dtype());
}

class Widening {
 public:
  explicit Widening(const phi::DeviceContext& context) : context_(context) {}

  // A tensor that is both input and output has one wide copy.
  DenseTensor* Wide(const DenseTensor& half) {
    auto [at, fresh] = copies_.try_emplace(&half);
    DenseTensor& wide = at->second;
    if (!fresh) return &wide;
    phi::DenseTensorMeta meta = half.meta();
    meta.dtype = DataType::FLOAT32, meta.offset = 0;
    wide = DenseTensor(std::shared_ptr<phi::Allocation>(), meta);
    if (half.Holder() && half.numel() == 0) context_.HostAlloc(&wide, DataType::FLOAT32);
    if (!HoldsValues(half)) return &wide;
    const auto convert = half.dtype() == DataType::FLOAT16 ? Convert<Float16, float> : Convert<BFloat16, float>;
    convert(half.data(), context_.HostAlloc(&wide, DataType::FLOAT32), half.numel());
    return &wide;
  }

  // Into the memory that `out` holds, if that fits.
  void Round(const DenseTensor& wide, DataType type, DenseTensor* out) const {
    if (!wide.Holder()) return;
    if (wide.dtype() != DataType::FLOAT32 || !IsHalf(type)) {
      *out = wide;
      return;
    }
    out->Resize(wide.dims());
    const auto convert = type == DataType::FLOAT16 ? Convert<float, Float16> : Convert<float, BFloat16>;
    void* rounded = context_.Alloc(out, type);
    if (wide.numel() > 0) convert(wide.data(), rounded, wide.numel());
  }

 private:
  const phi::DeviceContext& context_;
  std::map<const DenseTensor*, DenseTensor> copies_;
};

struct Rounding {
  const DenseTensor* wide;
  DataType type;
  DenseTensor* out;
};

// The CPU's optimizers ignore master weights, so they are given those as the weights.
void UseMasterWeights(Call& call, std::vector<Rounding>& roundings) {
  auto &weights = call.outputs.front(), &masters = call.outputs.back();
  for (size_t n = 0; n < std::min(weights.size(), masters.size()); ++n) {
    if (!IsHalf(weights[n]->dtype()) || !masters[n] || !HoldsValues(*masters[n])) continue;
    roundings.push_back({masters[n], weights[n]->dtype(), weights[n]});
    call.inputs.front()[n] = weights[n] = masters[n];
  }
}

// Indexing by tensors is given its offset, and in its fourth list the strides of its indices, in bytes.
void DoubleByteCounts(Call& call) {
  int lists = 0;
  for (auto& attribute : call.attributes) {
    if (auto* offset = paddle::get_if<int64_t>(&attribute)) *offset *= 2;
    if (auto* list = paddle::get_if<std::vector<int64_t>>(&attribute); list && ++lists == 4) {
      for (int64_t& stride : *list) stride *= 2;
    }
  }
}

// Shape inference gives most outputs their type. It leaves a cast in place, and some kernels' outputs, to the kernel.
DataType ResultType(const std::string& name, DataType kernel_type, const Call& call, const DenseTensor& out) {
  if (name == "cast") return call.Attribute<DataType>(0);
  return out.dtype() == DataType::UNDEFINED ? kernel_type : out.dtype();
}
}  // namespace

Body Widened(const std::string& name, DataType type, Body body) {
  return [name, type, optimizer = kOptimizers.count(name), body = std::move(body)](Call call) {
    Widening widening(*call.context);
    std::vector<Rounding> roundings;
    if (optimizer) UseMasterWeights(call, roundings);
    if (IsHalf(type) && name.find("index_elementwise") == 0) DoubleByteCounts(call);
    for (auto& list : call.inputs) {
      for (auto& in : list) {
        if (in && IsHalf(in->dtype())) in = widening.Wide(*in);
      }
    }
    for (auto& list : call.outputs) {
      for (auto& out : list) {
        if (!out) continue;
        const DataType result = ResultType(name, type, call, *out);
        if (!IsHalf(result) && !IsHalf(out->dtype())) continue;
        DenseTensor* wide = IsHalf(out->dtype()) || !out->Holder() ? widening.Wide(*out) : out;
        roundings.push_back({wide, result, std::exchange(out, wide)});
      }
    }
    for (auto& attribute : call.attributes) {
      auto* asked = paddle::get_if<DataType>(&attribute);
      if (asked && IsHalf(*asked)) *asked = DataType::FLOAT32;
    }
    body(std::move(call));
    for (auto [wide, result, out] : roundings) {
      const DenseTensor computed = *wide;
      if (wide == out) out->clear();
      widening.Round(computed, result, out);
    }
  };
}

}  // namespace virt
