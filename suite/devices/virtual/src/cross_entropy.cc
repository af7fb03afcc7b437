// Cross entropy over classes that are split between ranks. Paddle's kernel for custom devices has no bfloat16, and its
// gradient relies on a `one_hot` that accepts labels of other ranks' classes.
#include "collectives.h"
#include "values.h"

namespace virt {
namespace {

struct Labels {
  explicit Labels(const Call& call)
      : values(Read(call.In(1))),
        classes(call.In(0).dims()[call.In(0).dims().size() - 1]),
        ignored(call.Attribute<int64_t>(0)),
        first(call.Attribute<int>(1) * classes) {
    if (static_cast<int64_t>(values.size() * classes) != call.In(0).numel()) {
      Fail("The virtual device lacks c_softmax_with_cross_entropy for several labels a row.");
    }
  }
  bool Counts(size_t row) const { return values[row] != ignored; }
  bool Names(size_t element) const { return values[element / classes] == first + element % classes; }

  const Values values;
  const size_t classes;
  const double ignored, first;
};
}  // namespace

void ParallelCrossEntropy(Call call) {
  const DenseTensor& logits = call.In(0);
  const Labels labels(call);
  const size_t rows = labels.values.size(), classes = labels.classes;
  auto over_ranks = [&](Values& values, C_CCLReduceOp op) {
    if (call.Attribute<int>(2) > 1) AllReduce(GroupOf(call), values, op);
  };

  Values x = Read(logits), largest(rows, -INFINITY), total(rows), chosen(rows), loss(rows);
  for (size_t i = 0; i < x.size(); ++i) largest[i / classes] = std::max(largest[i / classes], x[i]);
  over_ranks(largest, MAX);
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] -= largest[i / classes];
    if (labels.Names(i)) chosen[i / classes] = x[i];
    total[i / classes] += x[i] = std::exp(x[i]);
  }
  over_ranks(chosen, SUM);
  over_ranks(total, SUM);
  for (size_t i = 0; i < x.size(); ++i) x[i] /= total[i / classes];
  for (size_t row = 0; row < rows; ++row) loss[row] = labels.Counts(row) ? std::log(total[row]) - chosen[row] : 0;
  Write(call, 0, x, logits.dims(), logits.dtype());
  Write(call, 1, loss, call.Out(1)->dims(), logits.dtype());
}

void ParallelCrossEntropyGrad(Call call) {
  const DenseTensor& softmax = call.In(0);
  const Labels labels(call);
  const Values loss_grad = Read(call.In(2));
  Values grad = Read(softmax);
  for (size_t i = 0; i < grad.size(); ++i) {
    const size_t row = i / labels.classes;
    grad[i] = labels.Counts(row) ? (grad[i] - labels.Names(i)) * loss_grad[row] : 0;
  }
  Write(call, 0, grad, softmax.dims(), softmax.dtype());
}

}  // namespace virt
