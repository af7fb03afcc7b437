// A rank that is stuck tells the ranks that it waits for all that it knows of stuck ranks. If each of those that it
// depends on has had every message that the others sent it, none of them can be the first to go on.
#include <algorithm>
#include <iomanip>
#include <set>
#include <sstream>

#include "kernels.h"
#include "transfers.h"

namespace virt {
namespace {

struct Stuck {
  uint64_t version = 0;
  std::string call;
  Counts awaited, sent;
};
using StuckRanks = std::map<int, Stuck>;

std::string Spelled(const StuckRanks& ranks) {
  std::ostringstream text;
  for (auto& [rank, stuck] : ranks) {
    text << rank << ' ' << stuck.version << ' ' << std::quoted(stuck.call) << ' ';
    for (const Counts* counts : {&stuck.awaited, &stuck.sent}) {
      text << counts->size() << ' ';
      for (auto& [link, count] : *counts) text << link << ' ' << count << ' ';
    }
  }
  return text.str();
}

void Learn(const std::string& spelled, StuckRanks& ranks) {
  std::istringstream text(spelled);
  for (int rank; text >> rank;) {
    Stuck stuck;
    text >> stuck.version >> std::quoted(stuck.call);
    for (Counts* counts : {&stuck.awaited, &stuck.sent}) {
      size_t links = 0;
      text >> links;
      for (std::string link; links-- && text >> link;) text >> (*counts)[link];
    }
    if (stuck.version > ranks[rank].version) ranks[rank] = stuck;
  }
}

// Gathers the ranks that this one depends on.
bool WaitsInVain(int rank, const StuckRanks& ranks, std::set<int>& involved) {
  if (!involved.insert(rank).second) return true;
  const Counts& awaited = ranks.at(rank).awaited;
  return std::all_of(awaited.begin(), awaited.end(), [&](const auto& link) {
    return std::any_of(ranks.begin(), ranks.end(), [&](const auto& peer) {
      const auto sent = peer.second.sent.find(link.first);
      return sent != peer.second.sent.end() && *sent == link && WaitsInVain(peer.first, ranks, involved);
    });
  });
}
}  // namespace

void ThrowIfDeadlocked(const std::string& call, const Awaited& awaited, uint64_t changes) {
  static uint64_t version = 0;
  Stuck own{++version, call, {}, Communicator::Sent()};
  for (auto [group, peer] : awaited) own.awaited.insert(group->Arrived(peer));
  if (awaited.empty() || Communicator::Changes() != changes) return;
  StuckRanks ranks{{GlobalRank(), own}};
  for (auto& [_, words] : Communicator::LastWords()) Learn(words, ranks);
  for (auto [group, peer] : awaited) group->Send(kStuck, peer, Spelled(ranks), nullptr, 0);
  std::set<int> involved;
  if (!WaitsInVain(GlobalRank(), ranks, involved)) return;
  std::string sides;
  for (int rank : involved) {
    sides += (sides.empty() ? "rank " : ", and rank ") + std::to_string(rank) + " waits in " + ranks[rank].call;
  }
  Fail("Deadlock on the virtual device: " + sides + ".");
}

}  // namespace virt
