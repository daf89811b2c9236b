// Gaussian log-densities under one diagonal covariance, in float32: one read of x and one write of the result.
#pragma once

#include "product.h"

namespace {

// out [B, N, K] = bias - sum_d precisions_d (x_nd - centre_d - offsets_kd)^2 / 2, with the square expanded.
// x is [B, N, D], offsets [B, K, D], centre and precisions [B, D], and bias [B].
void log_densities(Array<const float> x, Array<const float> centre, Array<const float> precisions,
                   Array<const float> offsets, Array<const float> bias, Array<float> out, int threads) {
  const Index rows = x.rows, width = x.columns, classes = offsets.rows, chunks = ceil_div(rows, kChunkRows);
  const Index padded_width = round_up(width, PackedWeights<float>::kLineWords), stride = round_up(classes, kLanes<float>);
  const int teams = x.layers >= 4 * threads ? threads : 1;  // many problems: one a thread
  in_parallel(x.layers, teams, [&](int, Index first_problem, Index last_problem) {
    for (Index b = first_problem; b < last_problem; ++b) {
      const auto middle = padded_copy(centre.row(b), width, 0.0f), weights = padded_copy(precisions.row(b), width, 0.0f);
      PackedWeights<float> packed(classes, padded_width);
      Scratch<float> intercepts(classes);
      in_parallel(classes, threads_for(classes * width, threads / teams), [&](int, Index begin, Index end) {
        Scratch<float> slopes(padded_width);
        for (Index j = begin; j < end; ++j) {
          Floats squares{};
          for_each_vector(offsets.layer(b).row(j), width, 0.0f, [&](Index at, Floats offset) {
            store(&slopes[at], offset * load(&weights[at]));
            squares += offset * load(&slopes[at]);
          });
          packed.set_class(j, slopes.data());
          intercepts[j] = bias[b] - sum_of(squares) / 2;
        }
      });
      const int workers = std::min<Index>(chunks, threads / teams);
      Tickets tickets(chunks, workers);
      in_parallel(chunks, workers, [&](int, Index, Index) {
        Scratch<float> centred(kChunkRows * padded_width), products(kChunkRows * stride);
        float halves[kChunkRows];
        tickets.for_each([&](Index chunk) {
          const Index first = chunk * kChunkRows, count = std::min(kChunkRows, rows - first);
          for (Index i = 0; i < count; ++i) {
            Floats squares{};
            for_each_vector(x.layer(b).row(first + i), width, 0.0f, [&](Index at, Floats value) {
              value -= load(&middle[at]);
              store(&centred[i * padded_width + at], value);
              squares += value * value * load(&weights[at]);
            });
            halves[i] = sum_of(squares) / 2;
          }
          packed.multiply(centred.data(), products.data(), stride);
          for (Index i = 0; i < count; ++i) {
            float* __restrict row = out.layer(b).row(first + i);
            for (Index j = 0; j < classes; ++j) row[j] = products[i * stride + j] - halves[i] + intercepts[j];
          }
        });
      });
    }
  });
}

}  // namespace
