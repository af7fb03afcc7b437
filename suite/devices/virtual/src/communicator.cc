#include "communicator.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>

#include "kernels.h"

namespace virt {
namespace {
using namespace std::chrono_literals;

struct Header {
  Lane lane;
  int global_rank;
  uint64_t from, call_bytes, data_bytes;
};

// Never destroyed: its threads outlive `main`.
struct Mail {
  std::mutex sending, state;
  std::condition_variable changed;
  uint64_t changes = 0;
  std::vector<const Communicator*> groups;
  std::map<int, std::string> last_words;
}& mail = *new Mail;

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

[[noreturn]] void Gone() { Fail("Connection closed by peer: a rank left the virtual device."); }
}  // namespace

int GlobalRank() { return std::atoi(std::getenv("PADDLE_TRAINER_ID") ?: "0"); }

void LeaveSignalsToPython() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

Communicator::Communicator(std::string name, size_t rank, size_t size)
    : rank(rank), size(size), name_(std::move(name)), peers_(size) {
  const int listener = Checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto address = Address(name_, rank);
  Checked(bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address));
  Checked(listen(listener, SOMAXCONN));
  std::thread(&Communicator::Accept, this, listener).detach();
  std::lock_guard lock(mail.state);
  mail.groups.push_back(this);
}

void Communicator::Accept(int listener) {
  LeaveSignalsToPython();  // the readers inherit this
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
    Keep(header.lane, header.from, header.global_rank, std::move(message));
  }
  close(socket);
  std::lock_guard lock(mail.state);
  if (peer) peer->gone = true;
  ++mail.changes, mail.changed.notify_all();
}

void Communicator::Keep(Lane lane, size_t from, int global_rank, Message message) {
  std::lock_guard lock(mail.state);
  Peer& peer = peers_[from];
  peer.global_rank = global_rank;
  if (lane == kStuck) {
    mail.last_words[global_rank] = message.call;
  } else {
    peer.lanes[lane].push_back(std::move(message)), ++peer.arrived;
    ++mail.changes, mail.changed.notify_all();
  }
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
    std::unique_lock lock(mail.state);
    if (mail.changed.wait_for(lock, 2ms, [&] { return peers_[to].gone; })) Gone();
  }
}

void Communicator::Send(Lane lane, size_t to, const std::string& call, const void* data, size_t bytes) {
  Peer& peer = peers_.at(to);
  const auto* first = static_cast<const char*>(data);
  std::lock_guard sending(mail.sending);
  peer.sent += lane != kStuck;
  if (to == rank) return Keep(lane, rank, GlobalRank(), {call, {first, first + bytes}});
  if (peer.socket < 0) peer.socket = Connect(to);
  const Header header{lane, GlobalRank(), rank, call.size(), bytes};
  const std::string head = std::string(reinterpret_cast<const char*>(&header), sizeof header) + call;
  const bool done = Whole(send, peer.socket, head.data(), head.size()) && Whole(send, peer.socket, first, bytes);
  if (!done && lane != kStuck) Gone();
}

std::optional<Message> Communicator::Take(Lane lane, size_t from, const std::string& call) {
  std::lock_guard lock(mail.state);
  Peer& peer = peers_.at(from);
  auto& queue = peer.lanes[lane];
  if (queue.empty() && peer.gone) Gone();
  if (queue.empty()) return std::nullopt;
  Message message = std::move(queue.front());
  queue.pop_front();
  if (message.call == call) return message;
  const bool sends = lane == kPairReady || lane == kBatchReady;
  const char* verbs[] = {lane == kCollective ? "" : "recv of ", lane == kCollective ? "" : "send of "};
  auto first = "rank " + std::to_string(GlobalRank()) + " calls " + verbs[sends] + call;
  auto second = "rank " + std::to_string(peer.global_rank) + " calls " + verbs[!sends] + message.call;
  if (peer.global_rank < GlobalRank()) first.swap(second);
  Fail("Ranks disagree on a collective: " + first + ", and " + second + ".");
}

std::string Communicator::Link(size_t from, size_t to) const {
  return name_ + "/" + std::to_string(from) + ">" + std::to_string(to);
}

Counts::value_type Communicator::Arrived(size_t from) const {
  std::lock_guard lock(mail.state);
  return {Link(from, rank), peers_[from].arrived};
}

Counts Communicator::Sent() {
  std::scoped_lock lock(mail.sending, mail.state);
  Counts sent;
  for (const auto* group : mail.groups) {
    for (size_t to = 0; to < group->size; ++to) sent[group->Link(group->rank, to)] = group->peers_[to].sent;
  }
  return sent;
}

uint64_t Communicator::Changes() {
  std::lock_guard lock(mail.state);
  return mail.changes;
}

bool Communicator::AwaitChange(uint64_t seen, std::chrono::milliseconds patience) {
  std::unique_lock lock(mail.state);
  return mail.changed.wait_for(lock, patience, [&] { return mail.changes != seen; });
}

std::map<int, std::string> Communicator::LastWords() {
  std::lock_guard lock(mail.state);
  return mail.last_words;
}

}  // namespace virt
