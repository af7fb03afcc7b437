#include "transfers.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

namespace virt {

struct Transfer {
  std::string line;
  std::vector<Exchange> exchanges{};
  bool open = false, posted = false, wanted = false, done = false;
  std::exception_ptr error{};
  std::vector<std::shared_ptr<std::vector<char>>> copies{};
};

namespace {
constexpr std::chrono::milliseconds kQuiet{200};

struct Queue {
  std::deque<Ticket> transfers;
  std::exception_ptr error;  // a communicator that has failed stays so
};

struct Traffic {
  std::recursive_mutex mutex;
  std::map<std::pair<Communicator*, std::optional<size_t>>, Queue> queues;
  std::atomic<size_t> unfinished = 0;
  bool helped = false;
}& traffic = *new Traffic;

thread_local int batch_depth = 0;
thread_local std::vector<Ticket> batch;

// A forked child has none of its parent's threads, and one of those may have held the mutex.
[[maybe_unused]] const int after_fork = pthread_atfork(nullptr, nullptr, [] { new (&traffic) Traffic; });

// The first exchange that still lacks a letter.
Exchange* Collect(Transfer& transfer) {
  for (Exchange& each : transfer.exchanges) {
    while (each.arrived.size() < each.in.size()) {
      const Letter& letter = each.in[each.arrived.size()];
      auto message = each.group->Take(letter.lane, letter.peer, letter.call);
      if (!message) return &each;
      each.arrived.push_back(std::move(*message));
    }
  }
  return nullptr;
}

void Deliver(const Exchange& exchange) {
  if (exchange.fold) return exchange.fold(exchange.arrived, exchange.in[0].span.data);
  for (size_t n = 0; n < exchange.in.size(); ++n) {
    std::copy_n(exchange.arrived[n].data.data(), exchange.in[n].span.bytes, exchange.in[n].span.data);
  }
}

// Whether the queue's first transfer is over.
bool Step(Queue& queue, Awaited& awaited) try {
  Transfer& transfer = *queue.transfers.front();
  if (queue.error) return true;
  if (transfer.open) return false;
  if (!std::exchange(transfer.posted, true)) {
    for (Exchange& each : transfer.exchanges) {
      for (auto& [lane, peer, call, span] : each.out) each.group->Send(lane, peer, call, span.data, span.bytes);
    }
  }
  if (Exchange* lacking = Collect(transfer)) {
    awaited.emplace_back(lacking->group, lacking->in[lacking->arrived.size()].peer);
    return false;
  }
  if (!transfer.wanted && queue.transfers.size() == 1) return false;
  std::for_each(transfer.exchanges.begin(), transfer.exchanges.end(), Deliver);
  return true;
} catch (...) {
  queue.error = std::current_exception();
  return true;
}

// Does all that needs no waiting.
Awaited Advance() {
  Awaited awaited;
  for (auto& [_, queue] : traffic.queues) {
    while (!queue.transfers.empty() && Step(queue, awaited)) {
      Transfer& over = *queue.transfers.front();
      over.done = true, over.error = queue.error;
      over.exchanges.clear(), over.copies.clear();
      queue.transfers.pop_front(), --traffic.unfinished;
    }
  }
  return awaited;
}

bool HasBacklog() {
  return std::any_of(traffic.queues.begin(), traffic.queues.end(),
                     [](const auto& each) { return each.second.transfers.size() > 1; });
}

// Peers wait for the transfers that lie behind another, whatever this rank's program does meanwhile.
void Help() {
  LeaveSignalsToPython();
  for (uint64_t seen;; Communicator::AwaitChange(seen, kQuiet)) {
    seen = Communicator::Changes();
    const auto held = HoldTransfers();
    Advance();
    if (!(traffic.helped = HasBacklog())) return;
  }
}

void Release() {
  Advance();
  if (HasBacklog() && !std::exchange(traffic.helped, true)) std::thread(Help).detach();
}

void FailIfDeadlocked(const Ticket& transfer, const Awaited& awaited, uint64_t seen) {
  for (auto& [_, queue] : traffic.queues) {
    if (!std::count(queue.transfers.begin(), queue.transfers.end(), transfer)) continue;
    const Transfer& first = *queue.transfers.front();
    auto lacks = [](const Exchange& each) { return each.arrived.size() < each.in.size(); };
    const auto lacking = std::find_if(first.exchanges.begin(), first.exchanges.end(), lacks);
    try {
      if (lacking != first.exchanges.end()) ThrowIfDeadlocked(lacking->call + " at " + first.line, awaited, seen);
    } catch (...) {
      queue.error = std::current_exception();
    }
  }
  Advance();
}
}  // namespace

std::unique_lock<std::recursive_mutex> HoldTransfers() { return std::unique_lock(traffic.mutex); }

Ticket Begin(Exchange exchange, const std::string& line) {
  const auto held = HoldTransfers();
  auto& transfers = traffic.queues[{exchange.group, exchange.pair}].transfers;
  if (transfers.empty() || !transfers.back()->open) {
    transfers.push_back(std::make_shared<Transfer>(Transfer{line, {}, InBatch()})), ++traffic.unfinished;
    if (InBatch()) batch.push_back(transfers.back());
  }
  const Ticket transfer = transfers.back();
  transfer->exchanges.push_back(std::move(exchange));
  if (!InBatch()) Release();
  return transfer;
}

bool IsFinished(const Ticket& transfer) {
  if (!transfer) return true;
  const auto held = HoldTransfers();
  if (transfer->open) return false;
  transfer->wanted = true;
  if (!transfer->done) Advance();
  if (transfer->error) std::rethrow_exception(transfer->error);
  return transfer->done;
}

void Finish(const Ticket& transfer) {
  if (!transfer) return;
  if (const auto held = HoldTransfers(); transfer->open) return void(transfer->wanted = true);
  for (uint64_t seen; seen = Communicator::Changes(), !IsFinished(transfer);) {
    if (Communicator::AwaitChange(seen, kQuiet)) continue;
    const auto held = HoldTransfers();
    FailIfDeadlocked(transfer, Advance(), seen);
  }
}

void FinishAll() {
  std::vector<Ticket> last;
  if (const auto held = HoldTransfers()) {
    for (auto& [_, queue] : traffic.queues) last.push_back(queue.transfers.empty() ? nullptr : queue.transfers.back());
  }
  std::for_each(last.begin(), last.end(), Finish);
}

bool InBatch() { return batch_depth > 0; }
void StartBatch() { ++batch_depth; }

void EndBatch() {
  if (--batch_depth > 0) return;
  std::vector<Ticket> wanted;
  if (const auto held = HoldTransfers()) {
    for (const Ticket& each : std::exchange(batch, {})) {
      each->open = false;
      if (each->wanted) wanted.push_back(each);
    }
    Release();
  }
  std::for_each(wanted.begin(), wanted.end(), Finish);
}

void Vacate(Span memory) {
  if (!traffic.unfinished) return;
  const auto held = HoldTransfers();
  std::shared_ptr<std::vector<char>> copy;
  auto move = [&](Transfer& transfer, std::vector<Letter>& letters) {
    for (Letter& letter : letters) {
      if (!memory.Overlaps(letter.span)) continue;
      if (!copy) copy = std::make_shared<std::vector<char>>(memory.data, memory.end());
      letter.span.data = copy->data() + (letter.span.data - memory.data);
      transfer.copies.push_back(copy);
    }
  };
  for (auto& [_, queue] : traffic.queues) {
    for (const Ticket& transfer : queue.transfers) {
      for (Exchange& each : transfer->exchanges) {
        if (!transfer->posted) move(*transfer, each.out);
        move(*transfer, each.in);
      }
    }
  }
}

}  // namespace virt
