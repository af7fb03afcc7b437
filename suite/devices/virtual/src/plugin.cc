// What Paddle calls on loading the plug-in. Memory is the host's.
#include <cstdlib>

#include "cards.h"
#include "collectives.h"
#include "kernels.h"
#include "streams.h"

namespace virt {
namespace {
constexpr size_t kDevices = 16;  // Paddle keeps memory statistics for no more
constexpr size_t kAlignment = 256;
thread_local int current_device = 0;

constexpr auto kNothing = [](auto...) { return C_SUCCESS; };

void ProvideDevices(C_DeviceInterface& device) {
  device.initialize = device.finalize = [] { return C_SUCCESS; };
  device.init_device = device.deinit_device = kNothing;
  device.set_device = [](C_Device which) { return current_device = which->id, C_SUCCESS; };
  device.get_device = [](C_Device which) { return which->id = current_device, C_SUCCESS; };
  device.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < kDevices; ++id) ids[id] = id;
    return C_SUCCESS;
  };
}

void ProvideMemory(C_DeviceInterface& device) {
  device.host_memory_allocate = [](C_Device, void** data, size_t bytes) {
    return posix_memalign(data, kAlignment, bytes) ? C_FAILED : C_SUCCESS;
  };
  device.host_memory_deallocate = [](C_Device, void* data, size_t) { return std::free(data), C_SUCCESS; };
  // Given no memory and no error, Paddle empties its cache, tries again, and then says what it says of a full GPU.
  device.device_memory_allocate = [](C_Device which, void** data, size_t bytes) {
    *data = nullptr;
    return cards::Take(which->id, bytes) && posix_memalign(data, kAlignment, bytes) ? C_FAILED : C_SUCCESS;
  };
  device.device_memory_deallocate = [](C_Device which, void* data, size_t bytes) {
    return std::free(data), cards::Return(which->id, bytes), C_SUCCESS;
  };
  device.device_memory_stats = [](C_Device which, size_t* total, size_t* free) {
    return *total = cards::Capacity(), *free = cards::Available(which->id), C_SUCCESS;
  };
  device.device_min_chunk_size = [](C_Device, size_t* bytes) { return *bytes = kAlignment, C_SUCCESS; };
}

// Older releases do not ask.
template <class Interface>
auto ProvideHalves(Interface& device, int) -> decltype(void(device.is_bfloat16_supported)) {
  device.is_float16_supported =
      device.is_bfloat16_supported = [](C_Device, bool* supported) { return *supported = true, C_SUCCESS; };
}
void ProvideHalves(C_DeviceInterface&, ...) {}
}  // namespace
}  // namespace virt

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(virt::kDeviceName);
  params->sub_device_type = const_cast<char*>("host");
  C_DeviceInterface& device = *params->interface = {};
  device.size = sizeof device;
  virt::ProvideDevices(device);
  virt::ProvideStreams(device);
  virt::ProvideMemory(device);
  virt::ProvideHalves(device, 0);
  virt::ProvideCollectives(device);
  virt::RegisterKernels();
}
