// The E-step: scores = sum_v weight_v softmax(X_v W_v' + b_v) + sum_u weight_u Y_u, finished a chunk at a time.
#pragma once

#include <atomic>

#include "product.h"
#include "softmax.h"

namespace {

// features: V packed matrices. slopes [V, K, widest], intercepts [V, K], weights [V + U], semantic [U, N, K].
// Writes scores [N, K], their row maxima peaks [N], each mixture's argmax votes [V, N] and, if given, visual [V, N, K].
template <class Operand>
void score(std::vector<Array<const Operand>> features, Array<const float> slopes, Array<const float> intercepts,
           Array<const float> weights, Array<const float> semantic, Array<float> scores, Array<float> peaks,
           Array<int32_t> votes, Array<float> visual, int threads) {
  const Index models = features.size(), rows = scores.rows, classes = scores.columns;
  const Index stride = round_up(classes, kLanes<float>);
  std::vector<PackedWeights<Operand>> packed;
  std::vector<Scratch<float>> offsets;
  for (Index v = 0; v < models; ++v) {
    packed.emplace_back(classes, features[v].columns);
    offsets.push_back(padded_copy(intercepts.row(v), classes, -kInfinity<float>));
  }
  in_parallel(models * classes, threads_for(models * classes * slopes.columns, threads), [&](int, Index begin, Index end) {
    for (Index at = begin; at < end; ++at) packed[at / classes].set_class(at % classes, slopes.row(at));
  });

  const Index chunks = ceil_div(rows, kChunkRows);
  std::atomic<Index> next_chunk = 0;  // rows are independent, so a faster thread may take more
  in_parallel(chunks, std::min<Index>(chunks, threads), [&](int, Index, Index) {
    Scratch<float> products(kChunkRows * stride), fused(kChunkRows * stride), row(stride);
    for (Index chunk; (chunk = next_chunk++) < chunks;) {
      const Index first = chunk * kChunkRows, count = std::min(kChunkRows, rows - first);
      std::fill(fused.begin(), fused.end(), 0.0f);
      for (Index v = 0; v < models; ++v) {
        packed[v].multiply(features[v].row(first), products.data(), stride);
        for (Index i = 0; i < count; ++i) {
          const float share = 1 / exponentiate_row(&products[i * stride], stride, offsets[v].data(), row.data()).sum;
          votes.row(v)[first + i] = first_peak(row.data(), classes);
          float* sum = &fused[i * stride];
          const float weight = weights[v] * share;
          for (Index at = 0; at < stride; at += kLanes<float>) store(sum + at, load(sum + at) + load(&row[at]) * weight);
          if (visual)
            std::transform(row.begin(), row.begin() + classes, visual.layer(v).row(first + i),
                           [&](float e) { return e * share; });
        }
      }
      for (Index i = 0; i < count; ++i) {
        float* sum = &fused[i * stride];
        for (Index u = 0; u < semantic.layers; ++u)
          for_each_vector(semantic.layer(u).row(first + i), classes, 0.0f,
                          [&](Index at, Floats value) { store(sum + at, load(sum + at) + value * weights[models + u]); });
        Floats peak{};  // no score is negative, and the padding is 0
        for (Index at = 0; at < stride; at += kLanes<float>) peak = larger(peak, load(sum + at));
        peaks[first + i] = largest_of(peak);
        std::copy_n(sum, classes, scores.row(first + i));
      }
    }
  });
}

}  // namespace
