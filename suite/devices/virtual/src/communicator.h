// The ranks of one group, joined by sockets in Linux's abstract namespace: those have no port and no file.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace virt {

// Collectives and sends each keep their own order. A stuck rank uses the third lane to say what it waits for.
enum Lane { kCollective, kPointToPoint, kWaiting };

struct Message {
  std::string call;  // such as "all_reduce (sum) of 4 float32"; both sides must word it alike
  std::vector<char> data;
};

// A send never waits for its receive: a thread takes in whatever arrives. So a communicator is never destroyed.
class Communicator {
 public:
  Communicator(std::string name, size_t rank, size_t size);

  void Send(Lane lane, size_t to, const std::string& call, const void* data, size_t bytes);
  // Throws if the peer made another call, waits for this rank in turn, or is gone.
  Message Receive(Lane lane, size_t from, const std::string& call);

  const size_t rank, size;

 private:
  struct Peer {
    int socket = -1;  // to the peer; it opens another for its own messages
    int global_rank = -1;
    bool gone = false;
    uint64_t sent = 0, arrived = 0;
    std::deque<Message> lanes[2];
    std::string waits_in;
    std::optional<uint64_t> waits_after;  // how many of this rank's messages it had when it said so
  };

  void Accept(int listener);
  void Read(int socket);
  int Connect(size_t to);
  [[noreturn]] void Disagree(const Peer& peer, const std::string& ours, const std::string& theirs) const;

  const std::string name_;
  const int global_rank_;
  std::vector<Peer> peers_;
  std::mutex sending_, state_;
  std::condition_variable changed_;
};

}  // namespace virt
