#include "communicator.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace virt {
namespace {
using namespace std::chrono_literals;

struct Header {
  Lane lane;
  int global_rank;
  uint64_t from, arrived, call_bytes, data_bytes;
};

sockaddr_un Address(const std::string& name, size_t rank) {
  sockaddr_un address{AF_UNIX, {}};
  (name + "/" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

int Checked(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "The virtual device has no socket");
  return result;
}

// An abstract socket has no permissions of its own.
bool SameUser(int socket) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

template <class Transfer, class Byte>
bool Whole(Transfer transfer, int socket, Byte* data, size_t bytes) {
  while (bytes) {
    const ssize_t done = transfer(socket, data, bytes, MSG_NOSIGNAL);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    data += done, bytes -= done;
  }
  return true;
}

[[noreturn]] void Gone() { throw std::runtime_error("Connection closed by peer: a rank left the virtual device."); }
}  // namespace

Communicator::Communicator(std::string name, size_t rank, size_t size)
    : rank(rank),
      size(size),
      name_(std::move(name)),
      global_rank_(std::atoi(std::getenv("PADDLE_TRAINER_ID") ?: "0")),
      peers_(size) {
  const int listener = Checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto address = Address(name_, rank);
  Checked(bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address));
  Checked(listen(listener, SOMAXCONN));
  std::thread(&Communicator::Accept, this, listener).detach();
}

void Communicator::Accept(int listener) {
  sigset_t all;  // signals are for Python's threads; the readers inherit this mask
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (int socket; (socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    if (SameUser(socket)) {
      std::thread(&Communicator::Read, this, socket).detach();
    } else {
      close(socket);
    }
  }
}

void Communicator::Read(int socket) {
  Peer* peer = nullptr;
  for (Header header; Whole(recv, socket, reinterpret_cast<char*>(&header), sizeof header) && header.from < size;) {
    peer = &peers_[header.from];
    Message message{std::string(header.call_bytes, 0), std::vector<char>(header.data_bytes)};
    if (!Whole(recv, socket, message.call.data(), header.call_bytes)) break;
    if (!Whole(recv, socket, message.data.data(), header.data_bytes)) break;
    std::lock_guard lock(state_);
    peer->global_rank = header.global_rank;
    if (header.lane == kWaiting) {
      peer->waits_in = message.call, peer->waits_after = header.arrived;
    } else {
      peer->lanes[header.lane].push_back(std::move(message)), ++peer->arrived;
    }
    changed_.notify_all();
  }
  close(socket);
  std::lock_guard lock(state_);
  if (peer) peer->gone = true;
  changed_.notify_all();
}

// Paddle makes a group's communicator at its first use, so the peer may not be listening yet.
int Communicator::Connect(size_t to) {
  const auto address = Address(name_, to);
  while (true) {
    const int socket = Checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 && SameUser(socket)) {
      return socket;
    }
    close(socket);
    std::unique_lock lock(state_);
    if (changed_.wait_for(lock, 2ms, [&] { return peers_[to].gone; })) Gone();
  }
}

void Communicator::Send(Lane lane, size_t to, const std::string& call, const void* data, size_t bytes) {
  Peer& peer = peers_.at(to);
  std::lock_guard sending(sending_);
  if (peer.socket < 0) peer.socket = Connect(to);
  Header header{lane, global_rank_, rank, 0, call.size(), bytes};
  {
    std::lock_guard lock(state_);
    peer.sent += lane != kWaiting;
    if (lane == kWaiting) header.arrived = *static_cast<const uint64_t*>(data);
  }
  const std::string head = std::string(reinterpret_cast<const char*>(&header), sizeof header) + call;
  const bool done = Whole(send, peer.socket, head.data(), head.size()) &&
                    Whole(send, peer.socket, static_cast<const char*>(data), bytes);
  if (!done && lane != kWaiting) Gone();
}

Message Communicator::Receive(Lane lane, size_t from, const std::string& call) {
  Peer& peer = peers_.at(from);
  auto& queue = peer.lanes[lane];
  const std::string ours = lane == kPointToPoint ? "recv of " + call : call;
  std::unique_lock lock(state_);
  for (std::optional<uint64_t> told; !changed_.wait_for(lock, 200ms, [&] { return !queue.empty(); });) {
    if (told != peer.arrived && !peer.gone) {
      told = peer.arrived;
      lock.unlock();
      Send(kWaiting, from, ours, &*told, sizeof *told);
      lock.lock();
    } else if (peer.waits_after == peer.sent) {  // it has had all that this rank sent, and still waits for it
      Disagree(peer, ours, peer.waits_in);
    } else if (peer.gone) {
      Gone();
    }
  }
  Message message = std::move(queue.front());
  queue.pop_front();
  if (message.call != call) Disagree(peer, ours, lane == kPointToPoint ? "send of " + message.call : message.call);
  return message;
}

void Communicator::Disagree(const Peer& peer, const std::string& ours, const std::string& theirs) const {
  auto first = "rank " + std::to_string(global_rank_) + " calls " + ours;
  auto second = "rank " + std::to_string(peer.global_rank) + " calls " + theirs;
  if (peer.global_rank < global_rank_) first.swap(second);
  throw std::runtime_error("Ranks disagree on a collective: " + first + ", and " + second + ".");
}

}  // namespace virt
