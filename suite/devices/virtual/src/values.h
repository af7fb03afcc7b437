// For the device's own kernels, which compute in float64 whatever type they are given.
#pragma once

#include <algorithm>

#include "half.h"
#include "kernels.h"

namespace virt {

using Values = std::vector<double>;

template <class Visitor>
void WithType(DataType type, Visitor visit) {
  switch (type) {
      // clang-format off
    case DataType::FLOAT16:  return visit(Float16(0));
    case DataType::BFLOAT16: return visit(BFloat16(0));
    case DataType::FLOAT32:  return visit(float{});
    case DataType::FLOAT64:  return visit(double{});
    case DataType::INT32:    return visit(int32_t{});
    case DataType::INT64:    return visit(int64_t{});
    // clang-format on
    default:
      Fail("The virtual device lacks this kernel for " + phi::DataTypeToString(type) + ".");
  }
}

inline Values Read(const DenseTensor& tensor) {
  Values values(tensor.numel());
  if (values.empty()) return values;
  WithType(tensor.dtype(), [&](auto zero) {
    std::copy_n(static_cast<const decltype(zero)*>(tensor.data()), values.size(), values.begin());
  });
  return values;
}

// An output that nobody wants is null.
inline void Write(const Call& call, size_t output, const Values& values, const phi::DDim& dims, DataType type) {
  DenseTensor* out = call.Out(output);
  if (!out) return;
  void* data = call.context->Alloc(&out->Resize(dims), type);
  WithType(type, [&](auto zero) {
    using T = decltype(zero);
    std::transform(values.begin(), values.end(), static_cast<T*>(data), [](double value) { return T(value); });
  });
}

// In the shape and type that the output has been given already.
inline void WriteAsInferred(const Call& call, size_t output, const Values& values) {
  const DenseTensor* out = call.Out(output);
  if (!out || out->dtype() == DataType::UNDEFINED) return;
  const int64_t count = values.size();
  Write(call, output, values, out->numel() == count ? out->dims() : phi::DDim{count}, out->dtype());
}

}  // namespace virt
