// Moves the data of collectives and sends, in the order in which each of NCCL's communicators would.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "communicator.h"
#include "races.h"

namespace virt {

struct Letter {
  Lane lane;
  size_t peer;
  std::string call;
  Span span;
};

// What one call sends, and what it awaits.
struct Exchange {
  Communicator* group;
  std::string call;
  std::vector<Letter> out{}, in{};
  std::function<void(const std::vector<Message>&, void*)> fold{};  // if set, makes the first of `in` from them all
  std::optional<size_t> pair{};  // outside a batch, NCCL has a communicator for each pair of ranks
  std::vector<Message> arrived{};
};

// One call, or all those of a batch. Its results are written only once somebody wants them, or another follows.
struct Transfer;
using Ticket = std::shared_ptr<Transfer>;

Ticket Begin(Exchange exchange, const std::string& line);
void Finish(const Ticket& transfer);  // within a batch, at its end
void FinishAll();
bool IsFinished(const Ticket& transfer);

void StartBatch();
void EndBatch();
bool InBatch();

// Transfers that still need this memory go on in a copy of it.
void Vacate(Span memory);
// While this is held, no transfer touches any memory.
std::unique_lock<std::recursive_mutex> HoldTransfers();

// deadlock.cc. For a rank that waits in `call`, and can do nothing until one of these peers writes.
using Awaited = std::vector<std::pair<Communicator*, size_t>>;
void ThrowIfDeadlocked(const std::string& call, const Awaited& awaited, uint64_t changes);

}  // namespace virt
