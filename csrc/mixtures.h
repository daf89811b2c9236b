// The diagonal mixtures' K x D arithmetic, fused: as two dozen PyTorch operations it is a sixth of a small solve.
// The twins, with the equations, are in sota_fast/solver/mixtures.py. Widths are whole vectors.
#pragma once

#include <cmath>

#include "arrays.h"

namespace {

// means [V, K, W] = sums + anchor_weight x anchors, at unit length. spreads [V, W] = sum_k (counts m - 2 sums) m.
void unit_means(Array<const float> sums, Array<const float> counts, Array<const float> anchors, float anchor_weight,
                Array<float> means, Array<float> spreads, int threads) {
  const Index width = sums.columns;
  in_parallel(sums.layers, threads_for(sums.layers * sums.rows * width / 16, threads), [&](int, Index begin, Index end) {
    for (Index v = begin; v < end; ++v) {
      ColumnSums<float> spread(width);
      for (Index j = 0; j < sums.rows; ++j) {
        const float *sum = sums.layer(v).row(j), *anchor = anchors.layer(v).row(j);
        float* mean = means.layer(v).row(j);
        Floats squares{};
        for (Index at = 0; at < width; at += kLanes<float>) {
          const Floats value = load(sum + at) + load(anchor + at) * anchor_weight;
          store(mean + at, value);
          squares += value * value;
        }
        const float scale = 1 / std::max(std::sqrt(sum_of(squares)), 1e-18f);
        for (Index at = 0; at < width; at += kLanes<float>) {
          const Floats value = load(mean + at) * scale;
          store(mean + at, value);
          spread.add(at, (value * counts[j] - 2 * load(sum + at)) * value);
        }
        spread.end_row();
      }
      std::copy_n(spread.finish().begin(), width, spreads.row(v));
    }
  });
}

// slopes [V, K, W] and intercepts [V, K] from means [V, K, W], variances [V, W] and temperatures [V].
void linear_form(Array<const float> means, Array<const float> variances, Array<const float> temperatures,
                 Array<float> slopes, Array<float> intercepts, int threads) {
  const Index classes = means.rows, width = means.columns;
  in_parallel(means.layers, threads_for(means.layers * classes * width / 16, threads), [&](int, Index begin, Index end) {
    Scratch<float> centre(width), precisions(width);
    for (Index v = begin; v < end; ++v) {
      ColumnSums<float> total(width);
      for (Index j = 0; j < classes; ++j, total.end_row())
        for (Index at = 0; at < width; at += kLanes<float>) total.add(at, load(means.layer(v).row(j) + at));
      const Scratch<double> sums = total.finish();
      for (Index at = 0; at < width; ++at) {
        centre[at] = sums[at] / classes;
        precisions[at] = 1 / (variances.row(v)[at] * temperatures[v]);
      }
      for (Index j = 0; j < classes; ++j) {
        Floats intercept{};
        for (Index at = 0; at < width; at += kLanes<float>) {
          const Floats offset = load(means.layer(v).row(j) + at) - load(&centre[at]), slope = offset * load(&precisions[at]);
          store(slopes.layer(v).row(j) + at, slope);
          intercept -= slope * (load(&centre[at]) + offset / 2);
        }
        intercepts.row(v)[j] = sum_of(intercept);
      }
    }
  });
}

}  // namespace
