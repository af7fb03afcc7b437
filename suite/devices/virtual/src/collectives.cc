// In a collective every rank writes to every other, if only to name its call, so that each sees any disagreement.
#include "collectives.h"

#include <algorithm>
#include <complex>
#include <functional>
#include <random>
#include <stdexcept>
#include <utility>

#include "communicator.h"
#include "half.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"

namespace virt {
namespace {
constexpr size_t kNameBytes = 48;
thread_local bool averaging = false;
thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> group_receives;

// In the order of the ranks, and rounded after each term as a ring rounds. Every rank gets the same bits.
template <class T, class Wide = T>
void Fold(const std::vector<Message>& parts, void* result, size_t count, C_CCLReduceOp op) {
  T* total = static_cast<T*>(result);
  std::copy_n(reinterpret_cast<const T*>(parts[0].data.data()), count, total);
  for (size_t rank = 1; rank < parts.size(); ++rank) {
    const T* part = reinterpret_cast<const T*>(parts[rank].data.data());
    for (size_t i = 0; i < count; ++i) {
      const Wide a = total[i], b = part[i];
      const bool less = std::real(a) < std::real(b);
      total[i] = T(op == MAX ? (less ? b : a) : op == MIN ? (less ? a : b) : op == PRODUCT ? Wide(a * b) : Wide(a + b));
    }
  }
  for (size_t i = 0; (op == AVG || averaging) && i < count; ++i) total[i] = T(Wide(total[i]) / Wide(parts.size()));
}

struct Element {
  const char* name;
  size_t bytes;
  decltype(&Fold<float>) fold;
};

Element Of(C_DataType type) {
  switch (type) {
      // clang-format off
    case BOOL:       return {"bool", 1, Fold<bool, int>};
    case UINT8:      return {"uint8", 1, Fold<uint8_t>};
    case INT8:       return {"int8", 1, Fold<int8_t>};
    case INT16:      return {"int16", 2, Fold<int16_t>};
    case INT32:      return {"int32", 4, Fold<int32_t>};
    case INT64:      return {"int64", 8, Fold<int64_t>};
    case FLOAT16:    return {"float16", 2, Fold<Float16, float>};
    case BFLOAT16:   return {"bfloat16", 2, Fold<BFloat16, float>};
    case FLOAT32:    return {"float32", 4, Fold<float>};
    case FLOAT64:    return {"float64", 8, Fold<double>};
    case COMPLEX64:  return {"complex64", 8, Fold<std::complex<float>>};
    case COMPLEX128: return {"complex128", 16, Fold<std::complex<double>>};
    // clang-format on
    default:
      throw std::runtime_error("The virtual device lacks collectives of type " + std::to_string(type) + ".");
  }
}

Communicator& Group(C_CCLComm comm) { return *reinterpret_cast<Communicator*>(comm); }
size_t Bytes(size_t count, C_DataType type) { return count * Of(type).bytes; }
std::string Amount(size_t count, C_DataType type) { return std::to_string(count) + " " + Of(type).name; }
std::string Member(size_t root) { return "member " + std::to_string(root) + " of the group"; }
std::string Reduction(const char* call, C_CCLReduceOp op, size_t count, C_DataType type) {
  const char* names[] = {"sum", "avg", "max", "min", "prod"};
  return std::string(call) + " (" + names[averaging ? AVG : op] + ") of " + Amount(count, type);
}

// `part` gives what goes to a rank, or null for nothing. Returns what came from each.
std::vector<Message> Exchange(Communicator& group, const std::string& call, size_t bytes,
                              const std::function<const void*(size_t)>& part) {
  std::vector<Message> parts(group.size);
  for (size_t to = 0; to < group.size; ++to) {
    const auto* data = static_cast<const char*>(part(to));
    if (to != group.rank) {
      group.Send(kCollective, to, call, data, data ? bytes : 0);
    } else if (data) {
      parts[to].data.assign(data, data + bytes);
    }
  }
  for (size_t from = 0; from < group.size; ++from) {
    if (from != group.rank) parts[from] = group.Receive(kCollective, from, call);
  }
  return parts;
}

void Deliver(const Message& message, void* to) {
  std::copy(message.data.begin(), message.data.end(), static_cast<char*>(to));
}

C_Status ReduceToAll(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm, C_Stream) {
  const auto call = Reduction("all_reduce", op, count, type);
  Of(type).fold(Exchange(Group(comm), call, Bytes(count, type), [&](size_t) { return in; }), out, count, op);
  return C_SUCCESS;
}

C_Status Reduce(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, size_t root, C_CCLComm comm,
                C_Stream) {
  const auto call = Reduction("reduce", op, count, type) + " to " + Member(root);
  const auto parts = Exchange(Group(comm), call, Bytes(count, type), [&](size_t to) { return to == root ? in : 0; });
  if (Group(comm).rank == root) Of(type).fold(parts, out, count, op);
  return C_SUCCESS;
}

C_Status ReduceScatter(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm, C_Stream) {
  const auto call = Reduction("reduce_scatter", op, count * Group(comm).size, type);
  const size_t bytes = Bytes(count, type);
  const auto parts = Exchange(Group(comm), call, bytes, [&](size_t to) { return static_cast<char*>(in) + to * bytes; });
  Of(type).fold(parts, out, count, op);
  return C_SUCCESS;
}

C_Status Broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm, C_Stream) {
  const auto call = "broadcast of " + Amount(count, type) + " from " + Member(root);
  const void* own = Group(comm).rank == root ? data : nullptr;
  Deliver(Exchange(Group(comm), call, Bytes(count, type), [&](size_t) { return own; }).at(root), data);
  return C_SUCCESS;
}

C_Status AllGather(void* in, void* out, size_t count, C_DataType type, C_CCLComm comm, C_Stream) {
  const size_t bytes = Bytes(count, type);
  const auto parts = Exchange(Group(comm), "all_gather of " + Amount(count, type), bytes, [&](size_t) { return in; });
  for (size_t from = 0; from < parts.size(); ++from) Deliver(parts[from], static_cast<char*>(out) + from * bytes);
  return C_SUCCESS;
}

// Each pair of ranks has its own sizes, so they are checked pair by pair.
C_Status AllToAll(const void** in, const size_t* in_counts, const C_DataType* in_types, void** out,
                  const size_t* out_counts, const C_DataType* out_types, size_t, size_t size, C_CCLComm comm,
                  C_Stream) {
  auto call = [](size_t count, C_DataType type) { return "alltoall with a part of " + Amount(count, type); };
  for (size_t to = 0; to < size; ++to) {
    Group(comm).Send(kCollective, to, call(in_counts[to], in_types[to]), in[to], Bytes(in_counts[to], in_types[to]));
  }
  for (size_t from = 0; from < size; ++from) {
    Deliver(Group(comm).Receive(kCollective, from, call(out_counts[from], out_types[from])), out[from]);
  }
  return C_SUCCESS;
}

C_Status Send(void* data, size_t count, C_DataType type, size_t to, C_CCLComm comm, C_Stream) {
  Group(comm).Send(kPointToPoint, to, Amount(count, type), data, Bytes(count, type));
  return C_SUCCESS;
}

// Within a group of calls, receives wait for its end, by when all of its sends have gone out.
C_Status Recv(void* data, size_t count, C_DataType type, size_t from, C_CCLComm comm, C_Stream) {
  auto receive = [=] { Deliver(Group(comm).Receive(kPointToPoint, from, Amount(count, type)), data); };
  group_depth ? group_receives.push_back(receive) : receive();
  return C_SUCCESS;
}

C_Status GroupEnd() {
  if (--group_depth == 0) {
    for (auto& receive : std::exchange(group_receives, {})) receive();
  }
  return C_SUCCESS;
}

C_Status NewName(C_CCLRootId* id) {
  std::random_device random;
  std::string name = "paddle-virtual-";
  while (name.size() < kNameBytes) name += 'a' + random() % 26;
  name.copy(static_cast<char*>(id->data), kNameBytes);
  return C_SUCCESS;
}

C_Status Join(size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
  *comm = reinterpret_cast<C_CCLComm>(new Communicator({static_cast<char*>(id->data), kNameBytes}, rank, size));
  return C_SUCCESS;
}
}  // namespace

C_CCLComm GroupOf(const Call& call) {
  const auto* context = dynamic_cast<phi::distributed::XCCLCommContext*>(call.context->GetCommContext());
  if (!context) throw std::runtime_error("The virtual device lacks a group for this operator: Paddle gave it none.");
  return static_cast<C_CCLComm>(context->GetXcclComm());
}

void AllReduce(C_CCLComm group, std::vector<double>& values, C_CCLReduceOp op) {
  ReduceToAll(values.data(), values.data(), values.size(), FLOAT64, op, group, nullptr);
}

// For like_gpu.py, which cannot catch an exception. The end of a batch returns the error's text, or null.
extern "C" void VirtualAverage(bool on) { averaging = on; }
extern "C" void VirtualStartBatch() { ++group_depth; }
extern "C" const char* VirtualEndBatch() try { return GroupEnd(), nullptr; } catch (const std::exception& error) {
  thread_local std::string text;
  return (text = error.what()).c_str();
}

void ProvideCollectives(C_DeviceInterface& device) {
  device.xccl_get_unique_id_size = [](size_t* size) { return *size = kNameBytes, C_SUCCESS; };
  device.xccl_get_unique_id = NewName;
  device.xccl_comm_init_rank = Join;
  device.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  device.xccl_all_reduce = ReduceToAll;
  device.xccl_reduce = Reduce;
  device.xccl_reduce_scatter = ReduceScatter;
  device.xccl_broadcast = Broadcast;
  device.xccl_all_gather = AllGather;
  device.xccl_all_to_all = AllToAll;
  device.xccl_send = Send;
  device.xccl_recv = Recv;
  device.xccl_group_start = [] { return ++group_depth, C_SUCCESS; };
  device.xccl_group_end = GroupEnd;
}

}  // namespace virt
