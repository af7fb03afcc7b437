// Fused attention over [batch, position, head, width]: flash, flashmask and memory-efficient. As on a GPU, dropout
// follows from a seed that the backward pass is handed, and every call takes one, whether it drops anything or not.
#include "paddle/phi/backends/context_pool.h"
#include "values.h"

namespace virt {
namespace {

// By the CPU's matmul, since a plain loop takes minutes for a real model's heads.
Values Product(const Values& a, int64_t a_rows, bool turn_a, const Values& b, int64_t b_rows, bool turn_b) {
  static const Body& matmul = *new Body(AsBody(phi::KernelFactory::Instance().SelectKernel(
      "matmul", {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT64})));
  auto matrix = [](const Values& values, int64_t rows) {
    auto memory = std::make_shared<phi::Allocation>(const_cast<double*>(values.data()), values.size() * sizeof(double),
                                                    phi::CPUPlace());
    return DenseTensor(memory, {DataType::FLOAT64, {rows, static_cast<int64_t>(values.size()) / rows}});
  };
  const DenseTensor x = matrix(a, a_rows), y = matrix(b, b_rows);
  Values product(x.dims()[turn_a] * y.dims()[!turn_b]);
  DenseTensor out = matrix(product, x.dims()[turn_a]);
  matmul({phi::DeviceContextPool::Instance().Get(phi::CPUPlace()), {{&x}, {&y}}, {turn_a, turn_b}, {{&out}}});
  return product;
}

// A tensor, by head. Where it has fewer heads than the queries, neighbouring ones of theirs share each.
struct Heads {
  Heads(const phi::DDim& dims, int64_t of_queries) : dims(dims), group(of_queries / dims[2]), all(product(dims)) {}
  Heads(const DenseTensor& tensor, int64_t of_queries) : Heads(tensor.dims(), of_queries) { all = Read(tensor); }

  size_t At(int64_t sample, int64_t head, size_t element) const {
    return ((sample * dims[1] + element / dims[3]) * dims[2] + head / group) * dims[3] + element % dims[3];
  }
  Values Of(int64_t sample, int64_t head) const {
    Values own(dims[1] * dims[3]);
    for (size_t i = 0; i < own.size(); ++i) own[i] = all[At(sample, head, i)];
    return own;
  }
  void Add(int64_t sample, int64_t head, const Values& own) {
    for (size_t i = 0; i < own.size(); ++i) all[At(sample, head, i)] += own[i];
  }

  const phi::DDim dims;
  const int64_t group;
  Values all;
};

class Attention {
 public:
  Attention(const Call& call, double dropout, bool causal)
      : call_(call),
        samples_(call.In(0).dims()[0]),
        queries_(call.In(0).dims()[1]),
        heads_(call.In(0).dims()[2]),
        keys_(call.In(1).dims()[1]),
        q_(call.In(0), heads_),
        k_(call.In(1), heads_),
        v_(call.In(2), heads_),
        dropout_(dropout),
        causal_(causal),
        scale_(1 / std::sqrt(q_.dims[3])),
        diagonal_(keys_ - queries_) {}

  // Added to the scores, and broadcast to [batch, head, query, key].
  Attention& Biased(const DenseTensor* bias) {
    if (!bias) return *this;
    bias_ = Read(*bias);
    for (int axis = 3, at = bias->dims().size() - 1; axis >= 0 && at >= 0; --axis, --at) {
      bias_dims_[axis] = bias->dims()[at];
    }
    return *this;
  }

  // By sample, head and key: the bounds of one or two ranges of queries that do not see it.
  Attention& Bounded(const DenseTensor& bounds) { return bounds_ = Read(bounds), bounds_dims_ = bounds.dims(), *this; }

  // Unlike flash attention, it takes a scale, and its causal mask starts in the top left corner.
  Attention& MemoryEfficient(float scale) {
    if (call_.inputs[4][0]) Fail("The virtual device lacks attention over packed sequences.");
    diagonal_ = 0;
    if (scale >= 0) scale_ = scale;
    return Biased(call_.inputs[3][0]);
  }

  // The outputs from `rest` on are each row's log-sum-exp, and the seed.
  void Forward(size_t rest, bool testing, const DenseTensor* fixed_seed = nullptr, const std::string& generator = "") {
    auto* source = generator.empty() ? call_.context->GetGenerator() : phi::GetRandomSeedGenerator(generator).get();
    const Values drawn = fixed_seed ? Read(*fixed_seed) : Values{static_cast<double>(source->Random64() >> 11), 0};
    seed_ = testing ? Values{kNoDropout, 0} : drawn;
    Heads out(phi::DDim{samples_, queries_, heads_, v_.dims[3]}, heads_);
    Values sums;
    ForEachHead([&](int64_t sample, int64_t head, Values& weights) {
      for (auto row = weights.begin(); row != weights.end(); row += keys_) {
        const double largest = *std::max_element(row, row + keys_);
        double total = 0;
        for (int64_t key = 0; key < keys_; ++key) total += std::exp(row[key] - largest);
        sums.push_back(largest == -INFINITY ? INFINITY : largest + std::log(total));  // a row may see no key
        for (int64_t key = 0; key < keys_; ++key) {
          row[key] = largest == -INFINITY ? 0 : std::exp(row[key] - largest) / total;
        }
      }
      for (size_t i = 0; i < weights.size(); ++i) weights[i] *= Kept(sample, head, i);
      out.Add(sample, head, Product(weights, queries_, false, v_.Of(sample, head), keys_, false));
    });
    Write(call_, 0, out.all, out.dims, call_.In(0).dtype());
    Write(call_, rest, sums, {samples_, heads_, queries_}, DataType::FLOAT32);
    Write(call_, rest + 1, seed_, {2}, DataType::INT64);
  }

  // From the output and the sums that it is given, from input `first` on. Ring attention passes those of all blocks.
  void Backward(size_t first) {
    const Heads out(call_.In(first), heads_), upstream(call_.In(call_.inputs.size() - 1), heads_);
    const Values sums = Read(call_.In(first + 1));
    seed_ = Read(call_.In(first + 2));
    Heads dq(q_.dims, heads_), dk(k_.dims, heads_), dv(v_.dims, heads_);
    Values dbias(bias_.size());
    ForEachHead([&](int64_t sample, int64_t head, Values& weights) {
      const Values y = out.Of(sample, head), dy = upstream.Of(sample, head);
      Values dscores = Product(dy, queries_, false, v_.Of(sample, head), keys_, true), along(queries_);
      for (size_t i = 0; i < y.size(); ++i) along[i / out.dims[3]] += y[i] * dy[i];
      for (size_t i = 0; i < weights.size(); ++i) {
        const double weight = std::exp(weights[i] - sums[(sample * heads_ + head) * queries_ + i / keys_]);
        const double kept = Kept(sample, head, i), change = weight * (dscores[i] * kept - along[i / keys_]);
        if (!dbias.empty()) dbias[InBias(sample, head, i)] += change;
        weights[i] = weight * kept, dscores[i] = change * scale_;
      }
      dq.Add(sample, head, Product(dscores, queries_, false, k_.Of(sample, head), keys_, false));
      dk.Add(sample, head, Product(dscores, queries_, true, q_.Of(sample, head), queries_, false));
      dv.Add(sample, head, Product(weights, queries_, true, dy, queries_, false));
    });
    const Values* gradients[] = {&dq.all, &dk.all, &dv.all, &dbias};
    for (size_t n = 0; n < call_.outputs.size(); ++n) {
      if (call_.inputs[n][0]) Write(call_, n, *gradients[n], call_.In(n).dims(), call_.In(n).dtype());
    }
  }

 private:
  static constexpr double kNoDropout = -1;

  // With its scores, by query and key. They are in float32, as a GPU's are, so that a large mask absorbs them.
  template <class Visitor>
  void ForEachHead(Visitor visit) const {
    for (int64_t n = 0; queries_ && keys_ && n < samples_ * heads_; ++n) {
      const int64_t sample = n / heads_, head = n % heads_;
      Values scores = Product(q_.Of(sample, head), queries_, false, k_.Of(sample, head), keys_, true);
      for (size_t i = 0; i < scores.size(); ++i) {
        const float score = scores[i] * scale_ + (bias_.empty() ? 0 : bias_[InBias(sample, head, i)]);
        scores[i] = Hidden(sample, head, i / keys_, i % keys_) ? -INFINITY : score;
      }
      visit(sample, head, scores);
    }
  }

  size_t InBias(int64_t sample, int64_t head, int64_t element) const {
    const int64_t place[] = {sample, head, element / keys_, element % keys_};
    size_t at = 0;
    for (int axis = 0; axis < 4; ++axis) at = at * bias_dims_[axis] + place[axis] % bias_dims_[axis];
    return at;
  }

  bool Hidden(int64_t sample, int64_t head, int64_t query, int64_t key) const {
    if (causal_ && key > query + diagonal_) return true;
    if (bounds_.empty()) return false;
    const int64_t heads = bounds_dims_[1], count = bounds_dims_[3];
    const double* bound = &bounds_[((sample * heads + head / (heads_ / heads)) * keys_ + key) * count];
    auto within = [&](int n) { return bound[n] <= query && query < bound[n + 1]; };
    if (causal_) return count == 1 ? query >= bound[0] : within(0);
    return count == 2 ? query >= bound[0] || query < bound[1] : within(0) || within(2);
  }

  // What dropout multiplies a weight by. SplitMix64 gives each its own number.
  double Kept(int64_t sample, int64_t head, size_t element) const {
    if (dropout_ == 0 || seed_[0] == kNoDropout) return 1;
    const uint64_t count = static_cast<uint64_t>(seed_[1]) + (sample * heads_ + head) * queries_ * keys_ + element;
    uint64_t bits = static_cast<int64_t>(seed_[0]) + (count + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) * 0x1p-64 < dropout_ ? 0 : 1 / (1 - dropout_);
  }

  const Call& call_;
  const int64_t samples_, queries_, heads_, keys_;
  const Heads q_, k_, v_;
  const double dropout_;
  const bool causal_;
  double scale_;
  int64_t diagonal_;
  Values bias_, bounds_, seed_;
  phi::DDim bias_dims_{1, 1, 1, 1}, bounds_dims_;
};

Attention Flash(const Call& call) {
  if (SwitchedOn("attention") && !IsHalf(call.In(0).dtype())) {
    Fail("On a GPU, flash attention takes only float16 and bfloat16.");
  }
  return Attention(call, call.Attribute<float>(0), call.Attribute<bool>(1));
}

void FlashForward(const Call& call, Attention& attention, size_t fixed_seed) {
  if (call.Attribute<bool>(2)) Fail("The virtual device lacks flash attention's return_softmax.");
  attention.Forward(2, call.Attribute<bool>(3), call.inputs[fixed_seed][0], call.Attribute<std::string>(4));
}

Attention Efficient(const Call& call) { return Attention(call, call.Attribute<double>(3), call.Attribute<bool>(2)); }
}  // namespace

void FlashAttention(Call call) { FlashForward(call, Flash(call).Biased(call.inputs[4][0]), 3); }
void FlashAttentionGrad(Call call) { Flash(call).Biased(call.inputs[6][0]).Backward(3); }
void FlashMask(Call call) { FlashForward(call, Flash(call).Bounded(call.In(3)), 4); }
void FlashMaskGrad(Call call) { Flash(call).Bounded(call.In(3)).Backward(4); }
void EfficientAttention(Call call) {
  Efficient(call).MemoryEfficient(call.Attribute<float>(4)).Forward(1, call.Attribute<bool>(5));
}
void EfficientAttentionGrad(Call call) { Efficient(call).MemoryEfficient(call.Attribute<float>(4)).Backward(6); }

// Where attention is not fused, Paddle still fuses its causal mask into the softmax, on all but the CPU.
void CausalSoftmax(Call call) {
  const DenseTensor& scores = call.In(0);
  const size_t width = scores.dims()[scores.dims().size() - 1];
  Values y = Read(scores);
  for (size_t start = 0; start < y.size(); start += width) {
    double *row = &y[start], *end = row + start / width % width + 1, total = 0;
    const double largest = *std::max_element(row, end);
    for (double* each = row; each != end; ++each) total += * each = std::exp(*each - largest);
    for (double* each = row; each != row + width; ++each) *each = each < end ? *each / total : 0;
  }
  Write(call, 0, y, scores.dims(), scores.dtype());
}

void CausalSoftmaxGrad(Call call) {
  const DenseTensor& out = call.In(0);
  const size_t width = out.dims()[out.dims().size() - 1];
  Values y = Read(out), dy = Read(call.In(1)), along(y.size() / width);
  for (size_t i = 0; i < y.size(); ++i) along[i / width] += y[i] * dy[i];
  for (size_t i = 0; i < y.size(); ++i) dy[i] = y[i] * (dy[i] - along[i / width]);
  Write(call, 0, dy, out.dims(), out.dtype());
}

}  // namespace virt
