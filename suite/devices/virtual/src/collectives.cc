// In a collective every rank writes to every other, if only to name its call, so that each sees any disagreement.
#include "collectives.h"

#include <algorithm>
#include <complex>
#include <functional>
#include <random>
#include <stdexcept>

#include "half.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "streams.h"

namespace virt {
namespace {
constexpr size_t kNameBytes = 48;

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
  for (size_t i = 0; op == AVG && i < count; ++i) total[i] = T(Wide(total[i]) / Wide(parts.size()));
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

using Parts = std::function<Span(size_t)>;  // by member; an empty span is nothing

Parts Same(void* data, size_t bytes) {
  return [=](size_t) { return Span(data, bytes); };
}
Parts Slices(void* data, size_t bytes) {
  return [=](size_t member) { return Span(static_cast<char*>(data) + member * bytes, bytes); };
}
Parts Only(size_t root, void* data, size_t bytes) {
  return [=](size_t member) { return member == root ? Span(data, bytes) : Span(); };
}

Exchange WithAll(C_CCLComm comm, const std::string& call, const Parts& to, const Parts& from) {
  Exchange exchange{&Group(comm), call};
  for (size_t member = 0; member < Group(comm).size; ++member) {
    exchange.out.push_back({kCollective, member, call, to(member)});
    exchange.in.push_back({kCollective, member, call, from(member)});
  }
  return exchange;
}

// A rank with no `out` keeps nothing.
Exchange Reduction(const char* name, const std::string& where, C_CCLComm comm, const Parts& to, void* out, size_t count,
                   size_t whole, C_DataType type, C_CCLReduceOp op) {
  const char* names[] = {"sum", "avg", "max", "min", "prod"};
  if (mode & kAveraging) op = AVG;
  const auto call = std::string(name) + " (" + names[op] + ") of " + Amount(whole, type) + where;
  Exchange exchange = WithAll(comm, call, to, Only(0, out, out ? Bytes(count, type) : 0));
  if (out) exchange.fold = [=](const auto& parts, void* result) { Of(type).fold(parts, result, count, op); };
  return exchange;
}

C_Status ReduceToAll(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                     C_Stream stream) {
  return Launch(stream, Reduction("all_reduce", "", comm, Same(in, Bytes(count, type)), out, count, count, type, op));
}

C_Status Reduce(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, size_t root, C_CCLComm comm,
                C_Stream stream) {
  const Parts to = Only(root, in, Bytes(count, type));
  if (Group(comm).rank != root) out = nullptr;
  return Launch(stream, Reduction("reduce", " to " + Member(root), comm, to, out, count, count, type, op));
}

C_Status ReduceScatter(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                       C_Stream stream) {
  const Parts to = Slices(in, Bytes(count, type));
  return Launch(stream, Reduction("reduce_scatter", "", comm, to, out, count, count * Group(comm).size, type, op));
}

C_Status Broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm, C_Stream stream) {
  const auto call = "broadcast of " + Amount(count, type) + " from " + Member(root);
  const size_t bytes = Bytes(count, type), own = Group(comm).rank == root ? bytes : 0;
  return Launch(stream, WithAll(comm, call, Same(data, own), Only(root, data, bytes - own)));
}

C_Status AllGather(void* in, void* out, size_t count, C_DataType type, C_CCLComm comm, C_Stream stream) {
  const size_t bytes = Bytes(count, type);
  return Launch(stream, WithAll(comm, "all_gather of " + Amount(count, type), Same(in, bytes), Slices(out, bytes)));
}

// Each pair of ranks has its own sizes, so they are checked pair by pair.
C_Status AllToAll(const void** in, const size_t* in_counts, const C_DataType* in_types, void** out,
                  const size_t* out_counts, const C_DataType* out_types, size_t, size_t size, C_CCLComm comm,
                  C_Stream stream) {
  auto part = [](size_t member, const void* data, size_t count, C_DataType type) {
    return Letter{kCollective, member, "alltoall with a part of " + Amount(count, type), {data, Bytes(count, type)}};
  };
  Exchange exchange{&Group(comm), "alltoall"};
  for (size_t member = 0; member < size; ++member) {
    exchange.out.push_back(part(member, in[member], in_counts[member], in_types[member]));
    exchange.in.push_back(part(member, out[member], out_counts[member], out_types[member]));
  }
  return Launch(stream, std::move(exchange));
}

// The data goes one way, and word that its receive has begun the other. So a send waits for its receive.
template <bool sends>
C_Status PointToPoint(void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm, C_Stream stream) {
  const bool pair = mode & kPointToPoint && !InBatch();
  const Letter payload{pair ? kPairData : kBatchData, peer, Amount(count, type), {data, Bytes(count, type)}};
  const Letter ready{pair ? kPairReady : kBatchReady, peer, payload.call, {}};
  const auto call = std::string(InBatch() ? "batched " : "") + (sends ? "send of " : "recv of ") + payload.call;
  Exchange exchange{&Group(comm), call, {sends ? payload : ready}, {sends ? ready : payload}};
  if (pair) exchange.pair = peer;
  return Launch(stream, std::move(exchange));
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
  if (!context) Fail("The virtual device lacks a group for this operator: Paddle gave it none.");
  return static_cast<C_CCLComm>(context->GetXcclComm());
}

void AllReduce(C_CCLComm group, std::vector<double>& values, C_CCLReduceOp op) {
  ReduceToAll(values.data(), values.data(), values.size(), FLOAT64, op, group, nullptr);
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
  device.xccl_send = PointToPoint<true>;
  device.xccl_recv = PointToPoint<false>;
  device.xccl_group_start = [] { return StartBatch(), C_SUCCESS; };
  device.xccl_group_end = [] { return EndBatch(), C_SUCCESS; };
}

}  // namespace virt
