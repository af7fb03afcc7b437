// Runs a body with a real CPUContext, on CPU tensors that are views of the device's memory. So a CPU kernel meets
// nothing that it does not meet on the CPU, and an update in place reaches the buffer that its tensor is a slice of.
// Paddle's own fallback to the CPU copies, and loses such updates.
#include <map>

#include "kernels.h"
#include "paddle/phi/backends/context_pool.h"

namespace virt {
namespace {
using Memory = std::shared_ptr<phi::Allocation>;

struct HostView : phi::Allocation {
  explicit HostView(Memory memory) : Allocation(memory->ptr(), memory->size(), phi::CPUPlace()), device(memory) {}
  const Memory device;
};

// What a body allocates counts as the device's memory.
struct ViewAllocator : phi::Allocator {
  AllocationPtr Allocate(size_t bytes) override {
    return {new HostView(device->Allocate(bytes)), [](phi::Allocation* view) { delete view; }};
  }
  phi::Allocator* device = nullptr;
};

class Host {
 public:
  // The caller's own context may be a process group's, which has no generator.
  explicit Host(const phi::Place& place) : device_(*phi::DeviceContextPool::Instance().Get(place)) {
    allocator_.device = const_cast<phi::Allocator*>(&device_.GetAllocator());
    context.SetAllocator(&allocator_);
    context.SetZeroAllocator(&device_.GetHostZeroAllocator());
    context.SetHostAllocator(&device_.GetHostAllocator());
    context.SetHostZeroAllocator(&device_.GetHostZeroAllocator());
    context.SetGenerator(device_.GetGenerator());
    context.SetHostGenerator(device_.GetHostGenerator());
  }

  // Kernels tell an update in place by comparing tensors or their memory, so each of those has one view.
  DenseTensor* View(const DenseTensor* tensor) {
    if (!tensor) return nullptr;
    auto [at, fresh] = tensors_.try_emplace(tensor);
    if (fresh) at->second = DenseTensor(View(tensor->Holder()), tensor->meta());
    return &at->second;
  }

  void Return(DenseTensor* output) {
    const DenseTensor& view = tensors_.at(output);
    DenseTensor result(OnDevice(view.Holder()), view.meta());
    result.ShareInplaceVersionCounterWith(*output);
    *output = result;
  }

  phi::CPUContext context;

 private:
  Memory View(const Memory& memory) {
    if (!memory || memory->place().GetType() == phi::AllocationType::CPU) return memory;
    Memory& view = views_[memory.get()];
    return view ? view : view = std::make_shared<HostView>(memory);
  }

  Memory OnDevice(const Memory& memory) {
    if (!memory) return nullptr;
    if (auto* view = dynamic_cast<HostView*>(memory.get())) return view->device;
    const auto& allocator = memory->size() ? device_.GetAllocator() : device_.GetZeroAllocator();
    Memory copy = const_cast<phi::Allocator&>(allocator).Allocate(memory->size());
    if (memory->size()) std::memcpy(copy->ptr(), memory->ptr(), memory->size());
    return copy;
  }

  const phi::DeviceContext& device_;
  ViewAllocator allocator_;
  std::map<const DenseTensor*, DenseTensor> tensors_;
  std::map<const phi::Allocation*, Memory> views_;
};
}  // namespace

Body OnHost(Body body) {
  return [body = std::move(body)](Call call) {
    Host host(call.context->GetPlace());
    const auto outputs = call.outputs;
    call.context = &host.context;
    for (auto& list : call.inputs) {
      for (auto& tensor : list) tensor = host.View(tensor);
    }
    for (auto& list : call.outputs) {
      for (auto& tensor : list) tensor = host.View(tensor);
    }
    body(std::move(call));
    for (auto& list : outputs) {
      for (auto* tensor : list) {
        if (tensor) host.Return(tensor);
      }
    }
  };
}

}  // namespace virt
