// Paddle calls a kernel in two ways. A static program passes a KernelContext. Eager code calls a plain function with
// the kernel's own signature, of which there are hundreds. One function stands in for all of those: it reads its
// arguments by the System V calling convention and the signature that Paddle registered.
#include <cstdarg>
#include <deque>

#include "half.h"
#include "kernels.h"
#include "paddle/phi/core/kernel_context.h"

// A function pointer carries no data, so each kernel gets a stub of 16 bytes. The stub puts the kernel's number in the
// last register for floating-point arguments, and jumps to VirtualEnter.
asm(R"(
  .pushsection .text
  .balign 16
  .hidden VirtualStubs
VirtualStubs:
  .set number, 0
  .rept 16384
  movl $number, %eax
  movd %eax, %xmm7
  jmp VirtualEnter
  .balign 16
  .set number, number + 1
  .endr
  .popsection
)");
extern "C" __attribute__((visibility("hidden"))) char VirtualStubs[16384][16];

namespace virt {
namespace {
using phi::AttributeType;
using Inputs = std::vector<const DenseTensor*>;
using Outputs = std::vector<DenseTensor*>;
using AnyInputs = std::vector<const phi::TensorBase*>;
constexpr size_t kFloatRegisters = 7;

struct Entry {
  phi::KernelArgsDef signature;
  Body body;
};
auto& entries = *new std::deque<Entry>;  // never destroyed: Paddle may call kernels as it exits

template <class... Types>
bool Is(const phi::TensorArgDef& argument) {
  return ((argument.type_index == typeid(Types)) || ...);
}

template <class Dense, class Base>
Dense* AsDense(Base* tensor) {
  if (tensor && !DenseTensor::classof(tensor)) Fail("The virtual device lacks sparse tensors.");
  return static_cast<Dense*>(tensor);
}

// Integers and references come from `words`, and floating-point numbers from `floats`.
struct Reader {
  va_list words;
  const double* floats;

  template <class T>
  T Value() {
    return BitCast<T>(va_arg(words, uint64_t));
  }
  template <class T>
  const T& Reference() {
    return *Value<const T*>();
  }

  Inputs Input(const phi::TensorArgDef& argument) {
    if (Is<DenseTensor>(argument)) return {&Reference<DenseTensor>()};
    if (Is<paddle::optional<DenseTensor>>(argument)) return {Reference<paddle::optional<DenseTensor>>().get_ptr()};
    if (Is<Inputs>(argument)) return Reference<Inputs>();
    if (Is<paddle::optional<Inputs>>(argument)) {
      const auto& list = Reference<paddle::optional<Inputs>>();
      return list && !list->empty() ? *list : Inputs{nullptr};
    }
    Inputs dense;
    for (const auto* tensor : Reference<AnyInputs>()) dense.push_back(AsDense<const DenseTensor>(tensor));
    return dense;
  }

  phi::Attribute Attribute(AttributeType type) {
    static_assert(std::is_trivially_copyable_v<phi::Place>);
    switch (type) {
        // clang-format off
      case AttributeType::BOOL:        return Value<bool>();
      case AttributeType::INT32:       return Value<int>();
      case AttributeType::INT64:       return Value<int64_t>();
      case AttributeType::FLOAT32:     return BitCast<float>(*floats++);
      case AttributeType::FLOAT64:     return *floats++;
      case AttributeType::STRING:      return Reference<std::string>();
      case AttributeType::BOOLS:       return Reference<std::vector<bool>>();
      case AttributeType::INT32S:      return Reference<std::vector<int>>();
      case AttributeType::INT64S:      return Reference<std::vector<int64_t>>();
      case AttributeType::FLOAT32S:    return Reference<std::vector<float>>();
      case AttributeType::FLOAT64S:    return Reference<std::vector<double>>();
      case AttributeType::STRINGS:     return Reference<std::vector<std::string>>();
      case AttributeType::SCALAR:      return Reference<phi::Scalar>();
      case AttributeType::SCALARS:     return Reference<std::vector<phi::Scalar>>();
      case AttributeType::INT_ARRAY:   return Reference<phi::IntArray>();
      case AttributeType::DATA_TYPE:   return Value<DataType>();
      case AttributeType::DATA_LAYOUT: return Value<phi::DataLayout>();
      case AttributeType::PLACE:       return va_arg(words, phi::Place);
      // clang-format on
      default:
        Fail("The virtual device lacks a kind of attribute that this Paddle has.");
    }
  }

  Outputs Output(const phi::TensorArgDef& argument) {
    return Is<Outputs>(argument) ? Reference<Outputs>() : Outputs{Value<DenseTensor*>()};
  }
};

void EnterStatic(const Entry& entry, phi::KernelContext* given) {
  RefuseIfForked();
  Call call{const_cast<phi::DeviceContext*>(&given->GetDeviceContext<phi::DeviceContext>())};
  for (size_t n = 0; n < entry.signature.input_defs().size(); ++n) {
    auto& list = call.inputs.emplace_back();
    const auto [first, end] = given->InputRangeAt(n);
    for (const auto* tensor : given->InputsBetween<phi::TensorBase>(first, end)) {
      list.push_back(AsDense<const DenseTensor>(tensor));
    }
  }
  for (size_t n = 0; n < given->AttrsSize(); ++n) call.attributes.push_back(given->AttrAt(n));
  for (size_t n = 0; n < entry.signature.output_defs().size(); ++n) {
    auto& list = call.outputs.emplace_back();
    for (auto [at, end] = given->OutputRangeAt(n); at < end; ++at) {
      list.push_back(AsDense<DenseTensor>(given->MutableOutputAt(at)));
    }
  }
  entry.body(std::move(call));
}
}  // namespace

extern "C" __attribute__((used, visibility("hidden"))) void VirtualEnter(double f0, double f1, double f2, double f3,
                                                                         double f4, double f5, double f6, double number,
                                                                         phi::DeviceContext* context, ...) {
  const Entry& entry = entries[BitCast<uint32_t>(number)];
  RefuseIfForked();
  const double floats[kFloatRegisters] = {f0, f1, f2, f3, f4, f5, f6};
  Reader reader{{}, floats};
  Call call{context};
  va_start(reader.words, context);
  for (auto& each : entry.signature.input_defs()) call.inputs.push_back(reader.Input(each));
  for (auto& each : entry.signature.attribute_defs()) call.attributes.push_back(reader.Attribute(each.type_index));
  for (auto& each : entry.signature.output_defs()) call.outputs.push_back(reader.Output(each));
  va_end(reader.words);
  entry.body(std::move(call));
}

bool CanEnter(const phi::KernelArgsDef& signature) {
  size_t floats = 0;
  for (auto& each : signature.attribute_defs()) {
    floats += each.type_index == AttributeType::FLOAT32 || each.type_index == AttributeType::FLOAT64;
  }
  for (auto& each : signature.input_defs()) {
    if (!Is<DenseTensor, paddle::optional<DenseTensor>, Inputs, paddle::optional<Inputs>, AnyInputs>(each))
      return false;
  }
  for (auto& each : signature.output_defs()) {
    if (!Is<DenseTensor*, Outputs>(each)) return false;
  }
  return floats <= kFloatRegisters && entries.size() < std::size(VirtualStubs);
}

phi::Kernel AsKernel(const std::string& name, const phi::KernelArgsDef& signature, Body body) {
  void* stub = VirtualStubs[entries.size()];
  const Entry* entry = &entries.emplace_back(Entry{signature, OnStream(name, std::move(body))});
  phi::Kernel kernel([entry](phi::KernelContext* given) { EnterStatic(*entry, given); }, stub);
  *kernel.mutable_args_def() = signature;
  return kernel;
}

Body AsBody(const phi::Kernel& kernel) {
  return [kernel](Call call) {
    phi::KernelContext given(call.context);
    for (auto& list : call.inputs) given.EmplaceBackInputs({list.begin(), list.end()});
    for (auto& attribute : call.attributes) given.EmplaceBackAttr(std::move(attribute));
    for (auto& list : call.outputs) given.EmplaceBackOutputs({list.begin(), list.end()});
    kernel(&given);
  };
}

}  // namespace virt
