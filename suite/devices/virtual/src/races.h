// Finds accesses to the device's memory that no stream order keeps apart, by vector clocks. So the answer does not
// depend on which of them happened to come first.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace virt {

struct Span {
  Span(const void* first = nullptr, size_t bytes = 0)
      : data(static_cast<char*>(const_cast<void*>(first))), bytes(bytes) {}
  char* end() const { return data + bytes; }
  bool Overlaps(Span other) const { return bytes && other.bytes && data < other.end() && other.data < end(); }
  bool Covers(Span other) const { return data <= other.data && other.end() <= end(); }

  char* data;
  size_t bytes;
};

// What the calling thread is doing, as far as Paddle does not say. The same as in streams.py.
enum Mode { kAveraging = 1, kPointToPoint = 2, kPolling = 4, kWatching = 8 };
inline thread_local int mode = 0;

// By stream, how many of its operations are known to be over.
using Clock = std::map<int, uint64_t>;
void Merge(Clock& into, const Clock& from);

// An operation on a stream, whose own place is in its clock.
struct Operation {
  int stream;
  Clock clock;
  std::string what, line;
};

// Throws if an earlier access may still be going on. The suite's own accesses count for nothing.
void Touch(const Operation& operation, Span span, bool writes);
bool WouldRace(const Operation& operation, Span span);

// What the host has waited for comes before all that it asks for afterwards.
void HostWaited(const Clock& clock, int stream);
bool HostKnows(const Clock& clock);

// The program's line. It costs a call of Python, which a kernel is worth only in a program with streams of its own.
std::string ProgramLine(bool of_kernel);

// From now on, memory that Paddle frees loses its history. A stream of the program's has its own allocator.
void FollowAllocations(int device, void* stream = nullptr);

}  // namespace virt
