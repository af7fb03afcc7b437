#include "streams.h"

#include <cstring>

#include "kernels.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/backends/device_manager.h"

namespace virt {
namespace {

// A point in a stream. An event is one, and a stream has its end.
struct Mark {
  int stream = -1;
  Clock clock{};
  Ticket transfer{};  // the last before it
  bool polled = false;
};

// A process group has one stream here. NCCL's has another for each peer, which only sends and receives use.
struct Stream {
  Mark end;
  Clock awaited{};  // the event that it last waited for, as a group's stream does before each call
  std::map<size_t, Mark> pairs{};
  Mark* latest = &end;
  std::string call{};  // since that wait. Paddle may follow a collective with a kernel that splits its result.
  std::string line{};
};

struct Streams {
  std::mutex mutex;
  int count = 0;
  Clock issued;
}& streams = *new Streams;

C_Stream Current(int device = phi::DeviceManager::GetDevice(kDeviceName)) {
  auto* context = phi::DeviceContextPool::Instance().Get(phi::CustomPlace(kDeviceName, device));
  return static_cast<C_Stream>(static_cast<phi::CustomContext*>(context)->stream());
}
Stream& Given(C_Stream stream) { return *reinterpret_cast<Stream*>(stream ? stream : Current()); }
Mark& Given(C_Event event) { return *reinterpret_cast<Mark*>(event); }

template <class Value>
Value Copied(const Value& shared) {
  std::lock_guard lock(streams.mutex);
  return shared;
}

Operation Tick(Mark& end, const std::string& what, const std::string& line) {
  if (end.stream < 0) end.stream = streams.count++;
  end.clock[end.stream] = ++streams.issued[end.stream], end.polled = false;
  return {end.stream, end.clock, what, line};
}

C_Status Synchronize(const Mark& shared) {
  const Mark mark = Copied(shared);
  HostWaited(mark.clock, mark.stream);
  return Finish(mark.transfer), C_SUCCESS;
}

// Paddle asks before it uses freed memory again, which `Vacate` has made safe. A program hears yes only if it insists.
C_Status Query(Mark& shared) {
  if (!(mode & kPolling)) return C_SUCCESS;
  const Mark mark = Copied(shared);
  if (!(mode & kWatching) && !HostKnows(mark.clock) && !std::exchange(shared.polled, true)) return C_FAILED;
  return IsFinished(mark.transfer) ? Synchronize(mark) : C_FAILED;
}

// The stream's next kernel would have to wait here anyway, and an error belongs to this line.
C_Status WaitEvent(C_Device, C_Stream handle, C_Event event) {
  Stream& stream = Given(handle);
  const Mark mark = Copied(Given(event));
  if (std::unique_lock lock{streams.mutex}) {
    Merge(stream.end.clock, mark.clock);
    stream.awaited = mark.clock, stream.latest = &stream.end, stream.call.clear();
  }
  return Finish(mark.transfer), C_SUCCESS;
}

template <const char* what, bool blocks>
C_Status CopyAsync(C_Device, C_Stream stream, void* to, const void* from, size_t bytes) {
  RefuseIfForked();
  const Operation operation = Enqueue(stream, what);
  Touch(operation, {from, bytes}, false), Touch(operation, {to, bytes}, true);
  std::memmove(to, from, bytes);
  return blocks ? Synchronize(Given(stream).end) : C_SUCCESS;
}

template <const char* what>
C_Status CopyBlocking(C_Device device, void* to, const void* from, size_t bytes) {
  return CopyAsync<what, true>(device, Current(device->id), to, from, bytes);
}

constexpr char kToDevice[] = "a copy to the device", kToHost[] = "a copy to the host", kWithin[] = "a copy";
}  // namespace

Operation Enqueue(C_Stream handle, const std::string& what) {
  Stream& stream = Given(handle);
  const std::string line = ProgramLine(true);
  std::unique_lock lock(streams.mutex);
  const Ticket before = stream.end.transfer;
  const bool own = stream.call.empty();
  Operation operation = Tick(stream.end, own ? what : stream.call, own ? line : stream.line);
  lock.unlock();
  return Finish(before), operation;
}

C_Status Launch(C_Stream handle, Exchange exchange) {
  Stream& stream = Given(handle);
  const bool computes = !handle || handle == Current();
  const std::string line = ProgramLine(false);
  std::unique_lock lock(streams.mutex);
  Mark& end = *(stream.latest = exchange.pair && !computes ? &stream.pairs[*exchange.pair] : &stream.end);
  Merge(end.clock, stream.awaited);
  const Operation operation = Tick(end, exchange.call, line);
  if (!computes) stream.call = exchange.call, stream.line = line;
  lock.unlock();
  for (const Letter& each : exchange.out) Touch(operation, each.span, false);
  for (const Letter& each : exchange.in) Touch(operation, each.span, true);
  const Ticket transfer = Begin(std::move(exchange), line.empty() ? "an unknown line" : line);
  if (computes) return Finish(transfer), C_SUCCESS;
  lock.lock();
  return end.transfer = transfer, C_SUCCESS;
}

// For streams.py, which cannot catch an exception. The end of a batch returns the error's text, or null.
extern "C" void VirtualStartBatch() { StartBatch(); }
extern "C" const char* VirtualEndBatch() try { return EndBatch(), nullptr; } catch (const std::exception& error) {
  thread_local std::string text;
  return (text = error.what()).c_str();
}

void ProvideStreams(C_DeviceInterface& device) {
  device.create_stream = [](C_Device which, C_Stream* stream) {
    FollowAllocations(which->id);  // a device's context makes its stream first, and then takes its allocator
    return *stream = reinterpret_cast<C_Stream>(new Stream), C_SUCCESS;
  };
  device.destroy_stream = [](C_Device, C_Stream stream) { return delete reinterpret_cast<Stream*>(stream), C_SUCCESS; };
  device.create_event = [](C_Device, C_Event* event) {
    return *event = reinterpret_cast<C_Event>(new Mark), C_SUCCESS;
  };
  device.destroy_event = [](C_Device, C_Event event) { return delete &Given(event), C_SUCCESS; };
  device.record_event = [](C_Device, C_Stream handle, C_Event event) {
    const Stream& stream = Given(handle);
    std::lock_guard lock(streams.mutex);
    return Given(event) = *stream.latest, Given(event).polled = false, C_SUCCESS;
  };
  device.stream_wait_event = WaitEvent;
  device.synchronize_stream = [](C_Device, C_Stream stream) { return Synchronize(Given(stream).end); };
  device.synchronize_event = [](C_Device, C_Event event) { return Synchronize(Given(event)); };
  device.synchronize_device = [](C_Device) { return HostWaited(Copied(streams.issued), -1), FinishAll(), C_SUCCESS; };
  device.query_stream = [](C_Device, C_Stream stream) { return Query(Given(stream).end); };
  device.query_event = [](C_Device, C_Event event) { return Query(Given(event)); };
  device.stream_add_callback = [](C_Device which, C_Stream stream, C_Callback callback, void* data) {
    C_Status status = C_SUCCESS;
    callback(which, stream, data, &status);
    return status;
  };
  // The host's memory is never pinned. So, as on CUDA, a copy has done with it by the time that it returns.
  device.memory_copy_h2d = CopyBlocking<kToDevice>, device.async_memory_copy_h2d = CopyAsync<kToDevice, false>;
  device.memory_copy_d2h = CopyBlocking<kToHost>, device.async_memory_copy_d2h = CopyAsync<kToHost, true>;
  device.memory_copy_d2d = CopyBlocking<kWithin>, device.async_memory_copy_d2d = CopyAsync<kWithin, false>;
  device.device_memory_set = [](C_Device which, void* data, unsigned char value, size_t bytes) {
    Touch(Enqueue(Current(which->id), "a fill"), {data, bytes}, true);
    return std::memset(data, value, bytes), C_SUCCESS;
  };
}

}  // namespace virt
