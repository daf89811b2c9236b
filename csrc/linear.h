// A network's linear layer with fixed weights, in 16-bit fixed point: mixed precision for processors without bfloat16.
// Each row of the input and of the weights has its own scale, so tiny gradients need no loss scaling.
#pragma once

#include <memory>

#include "inputs.h"

namespace {

class Linear {
  using Weights = PackedWeights<int16_t>;
  static constexpr Index kBandRows = 5 * kChunkRows;  // a panel of weights is read once for this many rows

 public:
  // weights [K, D].
  Linear(Array<const float> weights, int threads)
      : width_(round_up(weights.columns, kWidthStep)), weights_(weights.rows, width_) {
    in_parallel(weights.rows, threads_for(weights.rows * width_, threads), [&](int, Index begin, Index end) {
      Scratch<float> row(width_);
      for (Index j = begin; j < end; ++j) {
        std::copy_n(weights.row(j), weights.columns, row.data());
        weights_.set_class(j, row.data());
      }
    });
  }

  // out [N, K] = x [N, D] weights' + bias [K], which may be absent. A row that is not finite gives one that is not.
  void apply(Array<const float> x, Array<const float> bias, Array<float> out, int threads) const {
    const Index rows = round_up(x.rows, kTileRows);
    const std::unique_ptr<int16_t[]> packed(new int16_t[rows * width_]);
    std::fill(&packed[0] + x.rows * width_, &packed[0] + rows * width_, 0);
    Scratch<float> lengths(x.rows);
    in_parallel(x.rows, threads_for(x.rows * width_, threads), [&](int, Index begin, Index end) {
      for (Index i = begin; i < end; ++i)
        lengths[i] = pack_row(x.row(i), x.columns, &packed[i * width_], width_, 0, [](Index, Floats) {});
    });

    const Index band_rows = round_up(ceil_div(rows, ceil_div(rows, kBandRows)), kTileRows);
    const Index panels = ceil_div(out.columns, Weights::kPanel), jobs = ceil_div(rows, band_rows) * panels;
    Tickets tickets(jobs, threads);
    in_parallel(jobs, std::min<Index>(jobs, threads), [&](int, Index, Index) {
      Scratch<float> products(band_rows * Weights::kPanel);
      tickets.for_each([&](Index job) {
        const Index first = job / panels * band_rows, count = std::min(band_rows, x.rows - first);
        const Index j = job % panels * Weights::kPanel, columns = std::min(Weights::kPanel, out.columns - j);
        float offsets[Weights::kPanel] = {};
        if (bias) std::copy_n(&bias[j], columns, offsets);
        weights_.multiply_panel(&packed[first * width_], count, j, products.data(), Weights::kPanel);
        for (Index i = 0; i < count; ++i) {
          const float *product = &products[i * Weights::kPanel], length = lengths[first + i];
          float* to = out.row(first + i) + j;
          Index at = 0;
          for (; at + kLanes<float> <= columns; at += kLanes<float>) store(to + at, load(product + at) * length + load(offsets + at));
          for (; at < columns; ++at) to[at] = product[at] * length + offsets[at];
        }
      });
    });
  }

 private:
  Index width_;
  Weights weights_;
};

}  // namespace
