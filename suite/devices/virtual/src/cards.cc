// A process shows what it holds of a card as a lock of that length on a file that every process can open, even in a
// sandbox. So the kernel keeps the accounts, and frees the share of a process that dies.
#include "cards.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

#include "kernels.h"

namespace virt::cards {
namespace {
// An offset in the file is: machine (22 bits), card (4), seat (8), and blocks within that seat (28).
constexpr off_t kBlock = 256, kSeat = off_t{1} << 28, kCard = kSeat << 8, kMachine = kCard << 4;
constexpr size_t kLargest = size_t{64} << 30;

std::string Variable(const char* name) { return std::getenv(name) ?: ""; }
bool IsExclusive() { return Variable("VIRTUAL_COMPUTE_MODE") == "EXCLUSIVE_PROCESS"; }
bool IsLimited() { return !Variable("VIRTUAL_MEMORY_MIB").empty() || IsExclusive(); }
off_t Blocks(size_t bytes) { return (bytes + kBlock - 1) / kBlock; }

struct flock Ask(int command, short type, off_t start, off_t length) {
  static const int file = open("/dev/zero", O_RDWR | O_CLOEXEC);
  struct flock range = {type, SEEK_SET, start, length, 0};
  while (fcntl(file, command, &range)) {
    if (errno != EINTR) Fail("The virtual device lacks locks on /dev/zero, to share a card by.");
  }
  return range;
}

// The blocks that other processes hold. Each has one more than it uses, so that it is seen while it uses none.
off_t HeldByOthers(off_t from, off_t to) {
  if (from >= to) return 0;
  const auto found = Ask(F_GETLK, F_WRLCK, from, to - from);
  if (found.l_type == F_UNLCK) return 0;
  return HeldByOthers(from, found.l_start) + found.l_len + HeldByOthers(found.l_start + found.l_len, to);
}

struct Share {
  off_t seat = 0, blocks = 0;
};
auto& shares = *new std::map<std::pair<pid_t, int>, Share>;  // a forked child starts with nothing
std::mutex threads;

// While one lives, no other thread or process changes the card's accounts.
class Accounts {
 public:
  explicit Accounts(int card)
      : guard_(threads),
        start_(std::atol(Variable("VIRTUAL_MACHINE").c_str()) % (1 << 22) * kMachine + card * kCard),
        share_(shares[{getpid(), card}]) {
    Ask(F_SETLKW, F_WRLCK, start_, 1);
  }
  ~Accounts() { Ask(F_SETLK, F_UNLCK, start_, 1); }

  off_t Own() const { return share_.blocks; }
  off_t Others() const { return HeldByOthers(start_ + kSeat, start_ + kCard); }
  off_t Free() const { return std::max<off_t>(0, Blocks(Capacity()) - 2 - Own() - Others()); }

  void Hold(off_t blocks) {
    for (off_t seat = start_ + kSeat; !share_.seat; seat += kSeat) {
      if (!HeldByOthers(seat, seat + 1)) share_.seat = seat;
    }
    share_.blocks = blocks;
    Ask(F_SETLK, F_UNLCK, share_.seat, kSeat);
    Ask(F_SETLK, F_WRLCK, share_.seat, blocks + 1);
  }

 private:
  std::lock_guard<std::mutex> guard_;
  const off_t start_;
  Share& share_;
};
}  // namespace

size_t Capacity() {
  const double mebibytes = std::atof(Variable("VIRTUAL_MEMORY_MIB").c_str());
  return mebibytes > 0 ? std::min<double>(mebibytes * (1 << 20), kLargest) : kLargest;
}

size_t Available(int card) { return IsLimited() ? Accounts(card).Free() * kBlock : Capacity(); }

bool Take(int card, size_t bytes) {
  if (!IsLimited()) return bytes <= Capacity();
  Accounts accounts(card);
  if (IsExclusive() && accounts.Others()) {
    Fail("The device virtual:" + std::to_string(card) + " is busy or unavailable.");
  }
  if (Blocks(bytes) > accounts.Free()) return false;
  accounts.Hold(accounts.Own() + Blocks(bytes));
  return true;
}

void Return(int card, size_t bytes) {
  if (!IsLimited()) return;
  Accounts accounts(card);
  if (accounts.Own()) accounts.Hold(std::max<off_t>(0, accounts.Own() - Blocks(bytes)));
}
}  // namespace virt::cards
