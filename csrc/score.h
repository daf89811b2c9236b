// The E-step: scores = sum_v weight_v softmax(X_v W_v' + b_v) + sum_u weight_u Y_u, finished a chunk at a time.
// Block.score in backends/block.py defines the optional terms.
#pragma once

#include <atomic>

#include "product.h"
#include "softmax.h"

namespace {

// slopes [V, K, W], packed once for all blocks of rows. `widths` are those of the packed features.
template <class Operand>
struct Slopes {
  Slopes(std::vector<Index> widths, Array<const float> slopes, int threads) {
    for (const Index width : widths) models.emplace_back(slopes.rows, width);
    const Index count = slopes.layers * slopes.rows;
    in_parallel(count, threads_for(count * slopes.columns, threads), [&](int, Index begin, Index end) {
      for (Index at = begin; at < end; ++at) models[at / slopes.rows].set_class(at % slopes.rows, slopes.row(at));
    });
  }
  std::vector<PackedWeights<Operand>> models;
};

// sum += weight x posterior, the latter first tilted by `factors` (whole vectors) and rescaled to 1, if there are any.
ALWAYS_INLINE void add_posterior(const float* posterior, Index classes, const float* factors, float weight, float* sum) {
  if (factors) {
    Floats total{};
    for_each_vector(posterior, classes, 0.0f, [&](Index at, Floats value) { total += value * load(factors + at); });
    weight /= std::max(sum_of(total), 1e-30f);
  }
  for_each_vector(posterior, classes, 0.0f, [&](Index at, Floats value) {
    store(sum + at, load(sum + at) + (factors ? value * load(factors + at) : value) * weight);
  });
}

// features: V packed matrices. intercepts [V, K], weights [V + U], semantic [U, N, K].
// Optional: factors [U, K]; penalties [V, K] at labels [N]; bonuses [N, J] at bonus_classes [N, J].
// Writes scores [N, K], their row maxima peaks [N] and argmax favourites [N], each mixture's argmax votes [V, N] and,
// if given, its posterior visual [V, N, K].
template <class Operand>
void score(std::vector<Array<const Operand>> features, const Slopes<Operand>& slopes, Array<const float> intercepts,
           Array<const float> weights, Array<const float> factors, Array<const float> penalties,
           Array<const int32_t> bonus_classes, Array<const float> bonuses, Array<const int32_t> labels,
           Array<const float> semantic, Array<float> scores, Array<float> peaks, Array<int32_t> favourites,
           Array<int32_t> votes, Array<float> visual, int threads) {
  const Index models = features.size(), rows = scores.rows, classes = scores.columns;
  const Index stride = round_up(classes, kLanes<float>), chunks = ceil_div(rows, kChunkRows);
  std::vector<Scratch<float>> offsets, tilts;
  for (Index v = 0; v < models; ++v) offsets.push_back(padded_copy(intercepts.row(v), classes, -kInfinity<float>));
  for (Index u = 0; u < factors.rows; ++u) tilts.push_back(padded_copy(factors.row(u), classes, 0.0f));

  Tickets tickets(chunks, threads);
  in_parallel(chunks, std::min<Index>(chunks, threads), [&](int, Index, Index) {
    Scratch<float> products(kChunkRows * stride), fused(kChunkRows * stride);
    RowSoftmax<float> softmax(stride);
    tickets.for_each([&](Index chunk) {
      const Index first = chunk * kChunkRows, count = std::min(kChunkRows, rows - first);
      std::fill(fused.begin(), fused.end(), 0.0f);
      for (Index v = 0; v < models; ++v) {
        slopes.models[v].multiply(features[v].row(first), count, products.data(), stride);
        for (Index i = 0; penalties && i < count; ++i)
          products[i * stride + labels[first + i]] -= penalties.row(v)[labels[first + i]];
        softmax({products.data(), 1, count, stride}, 0, count, offsets[v].data(), [&](Index i, const auto& row) {
          votes.row(v)[first + i] = finish_softmax(row, classes, visual ? visual.layer(v).row(first + i) : nullptr);
          add_posterior(row.exponentials, stride, nullptr, weights[v] / row.sum, &fused[i * stride]);
        });
      }
      for (Index u = 0; u < semantic.layers; ++u)
        for (Index i = 0; i < count; ++i)
          add_posterior(semantic.layer(u).row(first + i), classes, factors ? tilts[u].data() : nullptr,
                        weights[models + u], &fused[i * stride]);
      for (Index j = 0; j < bonuses.columns; ++j)
        for (Index i = 0; i < count; ++i) fused[i * stride + bonus_classes.row(first + i)[j]] += bonuses.row(first + i)[j];
      for (Index i = 0; i < count; ++i) {
        const float* sum = &fused[i * stride];
        Floats peak{};  // no score is negative, and the padding is 0
        for (Index at = 0; at < stride; at += kLanes<float>) peak = larger(peak, load(sum + at));
        peaks[first + i] = largest_of(peak);
        favourites[first + i] = first_reaching(sum, classes, peaks[first + i]);
        std::copy_n(sum, classes, scores.row(first + i));
      }
    });
  });
}

}  // namespace
