// Which memory a kernel reads and writes: as a rule, all of its inputs and all of its outputs.
#include <algorithm>
#include <set>

#include "paddle/phi/backends/custom/custom_context.h"
#include "streams.h"

namespace virt {
namespace {

// Of their inputs these take only the shape, or share the memory.
const std::set<std::string> kReadNothing = {"full_batch_size_like", "full_like", "is_empty",
                                            "uniform_random_batch_size_like"};
const std::set<std::string> kTouchNothing = {"check_memory_continue", "depend",     "nop",        "set",
                                             "share_buffer",          "share_data", "view_dtype", "view_shape"};

// These are given a whole tensor, and change a part of it. One bucket may be filled while another is in flight.
const std::set<std::string> kWriteParts = {"index_add", "index_elementwise_put", "index_elementwise_put_with_tensor",
                                           "index_put", "put_along_axis",        "scatter",
                                           "set_value", "set_value_with_tensor", "strided_copy"};

// From its first element to its last.
Span Extent(const DenseTensor* tensor) {
  if (!tensor || !tensor->Holder() || tensor->numel() <= 0) return {};
  int64_t first = 0, last = tensor->numel() - 1;
  if (tensor->strides().size() == tensor->dims().size()) {
    last = 0;
    for (int axis = 0; axis < tensor->dims().size(); ++axis) {
      const int64_t reach = (tensor->dims()[axis] - 1) * tensor->strides()[axis];
      (reach < 0 ? first : last) += reach;
    }
  }
  const int64_t element = phi::SizeOf(tensor->dtype());
  const char* start = static_cast<const char*>(tensor->Holder()->ptr()) + tensor->meta().offset;
  return {start + first * element, static_cast<size_t>((last - first + 1) * element)};
}

Span ChangedBy(const Body& body, Call call, Span span) {
  const auto held = HoldTransfers();
  const std::vector<char> before(span.data, span.end());
  body(std::move(call));
  char *first = std::mismatch(span.data, span.end(), before.begin()).first, *end = span.end();
  while (end > first && end[-1] == before[end - 1 - span.data]) --end;
  return {first, static_cast<size_t>(end - first)};
}
}  // namespace

Body OnStream(const std::string& name, Body body) {
  if (kTouchNothing.count(name)) return body;
  return [name, reads = !kReadNothing.count(name), in_part = kWriteParts.count(name), body](Call call) {
    const auto* context = dynamic_cast<phi::CustomContext*>(call.context);
    const Operation operation = Enqueue(context ? static_cast<C_Stream>(context->stream()) : nullptr, name);
    Span whole = in_part ? Extent(call.Out(0)) : Span();
    if (!WouldRace(operation, whole)) whole = {};
    for (auto& list : call.inputs) {
      for (auto* tensor : list) {
        const bool updated = whole.bytes && &list == &call.inputs[0] && Extent(tensor).data == whole.data;
        if (reads && !updated) Touch(operation, Extent(tensor), false);
      }
    }
    if (whole.bytes) return Touch(operation, ChangedBy(body, std::move(call), whole), true);
    const auto outputs = call.outputs;
    body(std::move(call));
    for (auto& list : outputs) {
      for (auto* tensor : list) Touch(operation, Extent(tensor), true);
    }
  };
}

}  // namespace virt
