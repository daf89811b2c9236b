// Gaussian log-densities under one shared covariance, in float32: one read of x and one write of the result.
#pragma once

#include <functional>
#include <optional>

#include "product.h"

namespace {

// Weights for PackedWeights::substitute that turn a row x into z with factor z = x. Within a panel the unknowns are
// eliminated here, so that there each z_j depends only on earlier panels' z and on its own panel's x.
inline PackedWeights<float> pack_whitener(Array<const float> factor, Index padded_width, int threads) {
  constexpr Index kPanel = PackedWeights<float>::kPanel;
  const Index width = factor.rows, panels = ceil_div(width, kPanel);
  PackedWeights<float> packed(width, padded_width);
  in_parallel(panels, threads_for(width * width / 8, threads), [&](int, Index begin, Index end) {
    Scratch<float> rows(kPanel * padded_width);
    for (Index first = begin * kPanel; first < end * kPanel; first += kPanel) {
      for (Index j = first; j < std::min(first + kPanel, width); ++j) {
        float* __restrict row = &rows[(j - first) * padded_width];
        const float inverse = 1 / factor.row(j)[j];
        for (Index at = 0; at < first; ++at) row[at] = -factor.row(j)[at] * inverse;
        std::fill(row + first, row + padded_width, 0.0f);
        row[j] = inverse;
        for (Index k = first; k < j; ++k) {
          const float *earlier = &rows[(k - first) * padded_width], weight = factor.row(j)[k] * inverse;
          for (Index at = 0; at <= k; ++at) row[at] -= weight * earlier[at];
        }
        packed.set_class(j, row);
      }
    }
  });
  return packed;
}

// out [N, K] = bias - sum_d precisions_d (z_nd - offsets_kd)^2 / 2, with the square expanded.
// z_n is x_n - centre, whitened by the lower triangular `factor` [D, D] if there is one.
inline void log_densities_of(Array<const float> x, const float* centre, const float* precisions,
                             Array<const float> offsets, float bias, Array<const float> factor, Array<float> out,
                             int threads) {
  const Index width = x.columns, classes = offsets.rows, chunks = ceil_div(x.rows, kChunkRows);
  const Index padded_width = round_up(width, PackedWeights<float>::kLineWords), stride = round_up(classes, kLanes<float>);
  const auto middle = padded_copy(centre, width, 0.0f), weights = padded_copy(precisions, width, 0.0f);
  std::optional<PackedWeights<float>> whitener;
  if (factor) whitener = pack_whitener(factor, padded_width, threads);
  const auto half_square = [&](const float* row) {
    Floats squares{};
    for_each_vector(row, width, 0.0f, [&](Index at, Floats value) { squares += value * value * load(&weights[at]); });
    return sum_of(squares) / 2;
  };

  PackedWeights<float> packed(classes, padded_width);
  Scratch<float> intercepts(classes);
  in_parallel(classes, threads_for(classes * width / 16, threads), [&](int, Index begin, Index end) {
    Scratch<float> slopes(padded_width);
    for (Index j = begin; j < end; ++j) {
      std::transform(offsets.row(j), offsets.row(j) + width, precisions, slopes.begin(), std::multiplies());
      packed.set_class(j, slopes.data());
      intercepts[j] = bias - half_square(offsets.row(j));
    }
  });
  const int workers = std::min<Index>(chunks, threads);
  Tickets tickets(chunks, workers);
  in_parallel(chunks, workers, [&](int, Index, Index) {
    const Index held = std::min(kChunkRows, round_up(x.rows, kTileRows));
    Scratch<float> z(held * padded_width), products(held * stride);
    tickets.for_each([&](Index chunk) {
      const Index first = chunk * kChunkRows, count = std::min(kChunkRows, x.rows - first);
      for (Index i = 0; i < count; ++i)
        for_each_vector(x.row(first + i), width, 0.0f,
                        [&](Index at, Floats value) { store(&z[i * padded_width + at], value - load(&middle[at])); });
      if (whitener) whitener->substitute(z.data(), count);
      packed.multiply(z.data(), count, products.data(), stride);
      for (Index i = 0; i < count; ++i) {
        float *__restrict row = out.row(first + i), half = half_square(&z[i * padded_width]);
        for (Index j = 0; j < classes; ++j) row[j] = products[i * stride + j] - half + intercepts[j];
      }
    });
  });
}

// The same for a batch: x [B, N, D], centre and precisions [B, D], offsets [B, K, D], bias [B], factor [B, D, D].
void log_densities(Array<const float> x, Array<const float> centre, Array<const float> precisions,
                   Array<const float> offsets, Array<const float> bias, Array<const float> factor, Array<float> out,
                   int threads) {
  const int teams = x.layers >= 4 * threads ? threads : 1;  // many problems: one a thread
  in_parallel(x.layers, teams, [&](int, Index begin, Index end) {
    for (Index b = begin; b < end; ++b)
      log_densities_of(x.layer(b), centre.row(b), precisions.row(b), offsets.layer(b), bias[b],
                       factor ? factor.layer(b) : factor, out.layer(b), threads / teams);
  });
}

}  // namespace
