#include "races.h"

#include <pthread.h>

#include <algorithm>

#include "kernels.h"
#include "paddle/phi/core/memory/allocation/allocator_facade.h"
#include "transfers.h"

namespace virt {
namespace {

struct Access {
  Span span;
  bool writes;
  int stream;
  uint64_t time;
  std::string what, line;
};

struct History {
  std::mutex mutex;
  std::map<char*, std::pair<Span, std::vector<Access>>> blocks;  // by their ends
  Clock host;
}& history = *new History;

[[maybe_unused]] const int across_fork =
    pthread_atfork([] { history.mutex.lock(); }, [] { history.mutex.unlock(); }, [] { history.mutex.unlock(); });

// Given by streams.py. Until then, and in a process that is not under test, nothing is a race.
struct Python {
  void* (*thread_state)();
  void (*line)(char* text, size_t bytes);
  void (*race)(const char* text, const void* address);
  bool lines_of_kernels;
} python{};

// Paddle's own threads must not ask for the interpreter: whoever has it may be waiting for them.
bool InPython() { return python.thread_state && python.thread_state(); }
bool Counted() { return python.race && !(mode & kWatching); }

bool Includes(const Clock& clock, int stream, uint64_t time) {
  const auto known = clock.find(stream);
  return known != clock.end() && known->second >= time;
}

std::vector<Access>* AccessesAround(Span span) {
  const auto block = history.blocks.upper_bound(span.data);
  return block != history.blocks.end() && block->second.first.Overlaps(span) ? &block->second.second : nullptr;
}

const Access* Unordered(const std::vector<Access>& accesses, const Operation& operation, Span span, bool writes) {
  for (const Access& each : accesses) {
    if (!(writes || each.writes) || !each.span.Overlaps(span)) continue;
    if (!Includes(operation.clock, each.stream, each.time) && !Includes(history.host, each.stream, each.time)) {
      return &each;
    }
  }
  return nullptr;
}

std::string At(const std::string& line) { return line.empty() ? "" : " at " + line; }

[[noreturn]] void Report(const Access& earlier, const Operation& later, Span span, bool writes) {
  const auto text = earlier.what + At(earlier.line) + " may still be " + (earlier.writes ? "writing" : "reading") +
                    " memory that " + later.what + (writes ? " overwrites" : " reads") + At(ProgramLine(false));
  if (InPython()) python.race(text.c_str(), std::max(span.data, earlier.span.data));
  Fail("Race on the virtual device: " + text + ".");
}

// Paddle hands out freed memory again without a word to the device, so this stands in front of its allocator.
class Follower : public paddle::memory::allocation::Allocator {
 public:
  explicit Follower(std::shared_ptr<Allocator> inner) : inner_(std::move(inner)) {}
  bool IsAllocThreadSafe() const override { return true; }

 private:
  phi::Allocation* AllocateImpl(size_t bytes) override {
    phi::Allocation* memory = inner_->Allocate(bytes).release();
    const Span span(memory->ptr(), memory->size());
    std::lock_guard lock(history.mutex);
    history.blocks[span.end()] = {span, {}};
    return memory;
  }

  void FreeImpl(phi::Allocation* memory) override {
    const Span span(memory->ptr(), memory->size());
    Vacate(span);
    if (std::unique_lock lock{history.mutex}) history.blocks.erase(span.end());
    inner_->Free(memory);
  }

  uint64_t ReleaseImpl(const phi::Place& place) override { return inner_->Release(place); }

  const std::shared_ptr<Allocator> inner_;
};
}  // namespace

void Merge(Clock& into, const Clock& from) {
  for (auto [stream, time] : from) into[stream] = std::max(into[stream], time);
}

void Touch(const Operation& operation, Span span, bool writes) {
  if (!Counted()) return;
  std::unique_lock lock(history.mutex);
  auto* accesses = AccessesAround(span);
  if (!accesses) return;
  if (const Access* found = Unordered(*accesses, operation, span, writes)) {
    const Access earlier = *found;
    lock.unlock();
    Report(earlier, operation, span, writes);
  }
  // Whatever would race with one of these races with the new access too.
  auto outdated = [&](const Access& each) {
    return span.Covers(each.span) && (writes || (!each.writes && each.stream == operation.stream));
  };
  accesses->erase(std::remove_if(accesses->begin(), accesses->end(), outdated), accesses->end());
  const uint64_t time = operation.clock.at(operation.stream);
  accesses->push_back({span, writes, operation.stream, time, operation.what, operation.line});
}

bool WouldRace(const Operation& operation, Span span) {
  std::lock_guard lock(history.mutex);
  const auto* accesses = AccessesAround(span);
  return accesses && Unordered(*accesses, operation, span, true);
}

// A data loader's thread waits whenever it likes, so the program can count on nothing but that thread's own work.
void HostWaited(const Clock& clock, int stream) {
  if (!Counted()) return;
  const bool whole = InPython() || !clock.count(stream);
  std::lock_guard lock(history.mutex);
  Merge(history.host, whole ? clock : Clock{{stream, clock.at(stream)}});
}

bool HostKnows(const Clock& clock) {
  std::lock_guard lock(history.mutex);
  return std::all_of(clock.begin(), clock.end(),
                     [](auto each) { return Includes(history.host, each.first, each.second); });
}

std::string ProgramLine(bool of_kernel) {
  char text[512] = "";
  if (Counted() && (python.lines_of_kernels || !of_kernel) && InPython()) python.line(text, sizeof text);
  return text;
}

void FollowAllocations(int device, void* stream) {
  auto& facade = paddle::memory::allocation::AllocatorFacade::Instance();
  const phi::CustomPlace place(kDeviceName, device);
  auto& slot = const_cast<std::shared_ptr<paddle::memory::allocation::Allocator>&>(
      stream ? facade.GetAllocator(place, stream) : facade.GetAllocator(place));
  if (!dynamic_cast<Follower*>(slot.get())) slot = std::make_shared<Follower>(slot);
}

extern "C" void VirtualConnect(decltype(Python::thread_state) thread_state, decltype(Python::line) line,
                               decltype(Python::race) race) {
  python = {thread_state, line, race, python.lines_of_kernels};
}
extern "C" void VirtualNewStream(int device, void* stream) {
  FollowAllocations(device, stream);
  python.lines_of_kernels = true;
}
extern "C" int VirtualAddMode(int bits) { return std::exchange(mode, mode | bits); }
extern "C" void VirtualSetMode(int bits) { mode = bits; }

}  // namespace virt
