// The ranks of one group, joined by sockets in Linux's abstract namespace: those have no port and no file.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace virt {

// Each keeps its own order. A receiver says that it is ready on the lane after the data's. As on NCCL, a send in a
// batch never meets a receive outside one. The last lane is for deadlock.cc.
enum Lane { kCollective, kPairData, kPairReady, kBatchData, kBatchReady, kStuck };

struct Message {
  std::string call;  // such as "all_reduce (sum) of 4 float32"; both sides must word it alike
  std::vector<char> data;
};

// By link, which is one direction between two members of a group, how many messages have passed.
using Counts = std::map<std::string, uint64_t>;

// A thread takes in whatever arrives, so a communicator is never destroyed.
class Communicator {
 public:
  Communicator(std::string name, size_t rank, size_t size);

  void Send(Lane lane, size_t to, const std::string& call, const void* data, size_t bytes);
  // Nothing, if it has not come yet. Throws if the peer made another call, or is gone.
  std::optional<Message> Take(Lane lane, size_t from, const std::string& call);
  Counts::value_type Arrived(size_t from) const;

  // Of all groups together.
  static Counts Sent();
  static uint64_t Changes();
  static bool AwaitChange(uint64_t seen, std::chrono::milliseconds patience);
  static std::map<int, std::string> LastWords();  // what each rank last sent on kStuck

  const size_t rank, size;

 private:
  struct Peer {
    int socket = -1;  // to the peer; it opens another for its own messages
    int global_rank = -1;
    bool gone = false;
    uint64_t sent = 0, arrived = 0;
    std::deque<Message> lanes[kStuck];
  };

  void Accept(int listener);
  void Read(int socket);
  void Keep(Lane lane, size_t from, int global_rank, Message message);
  int Connect(size_t to);
  std::string Link(size_t from, size_t to) const;

  const std::string name_;
  std::vector<Peer> peers_;
};

int GlobalRank();
void LeaveSignalsToPython();

}  // namespace virt
