// The exact transport loss and its gradient in one call: at a training batch's size, PyTorch's dozen small operations
// would take several times as long as the arithmetic. Its twin is the general path of sota_fast/transport/points.py.
#pragma once

#include <memory>
#include <stdexcept>

#include "assignment.h"
#include "gaussian.h"

namespace {

// Point i is row i of `x` [N, D], joined with row labels[i] of `x_table` [K, E] if there is one; likewise for y.
// Returns `scale` times the mean of |x - y|^2 under the cheapest matching, and writes its gradients in x and x_table.
double match(Array<const float> x, Array<const float> y, Array<const float> x_table, Array<const float> y_table,
             Array<const int64_t> labels, double scale, Array<float> in_x, Array<float> in_table, int threads) {
  const Index size = x.rows, width = x.columns + x_table.columns;
  for (Index i = 0; i < labels.columns; ++i)
    if (labels[i] < 0 || labels[i] >= x_table.rows) throw std::out_of_range("label");
  const auto for_each_part = [&](auto visit) {  // visit(x's rows, y's, the gradient's, their row of a point, offset)
    visit(x, y, in_x, [](Index i) { return i; }, Index{0});
    if (x_table) visit(x_table, y_table, in_table, [&](Index i) { return labels[i]; }, x.columns);
  };

  // Both sets about y's first point, where the expanded square keeps its digits.
  const std::unique_ptr<float[]> points(new float[2 * size * width]);
  const Array<float> near_x{points.get(), 1, size, width}, near_y{near_x.row(size), 1, size, width};
  in_parallel(size, threads_for(size * width / 16, threads), [&](int, Index begin, Index end) {
    for_each_part([&](auto xs, auto ys, auto, auto row_of, Index offset) {
      for (Index i = begin; i < end; ++i)
        for (const auto& [from, to] : {std::pair{xs, near_x}, std::pair{ys, near_y}})
          std::transform(from.row(row_of(i)), from.row(row_of(i) + 1), ys.row(row_of(0)), to.row(i) + offset, std::minus());
    });
  });
  Scratch<float> cost(size * size), zeros(width), minus_ones(width, -1);  // a precision of -1 gives |x - y|^2 / 2
  log_densities_of({near_x.data, 1, size, width}, zeros.data(), minus_ones.data(), {near_y.data, 1, size, width}, 0, {},
                   {cost.data(), 1, size, size}, threads);
  std::vector<int64_t> partners(size);
  assign<float>({cost.data(), 1, size, size}, {partners.data(), 1, 1, size});

  double total = 0;
  Scratch<float> gaps(width);
  const float slope = 2 * scale / size;
  for_each_part([&](auto xs, auto ys, Array<float> gradient, auto row_of, Index) {
    std::fill(gradient.data, gradient.row(gradient.rows), 0.0f);
    for (Index i = 0; i < size; ++i) {
      const float *from = xs.row(row_of(i)), *to = ys.row(row_of(partners[i]));
      std::transform(from, from + xs.columns, to, gaps.begin(), std::minus());
      Floats squares{};
      for_each_vector(gaps.data(), xs.columns, 0.0f, [&](Index, Floats gap) { squares += gap * gap; });
      total += sum_of(squares);
      float* __restrict out = gradient.row(row_of(i));
      for (Index at = 0; at < xs.columns; ++at) out[at] += slope * gaps[at];
    }
  });
  return scale * total / size;
}

}  // namespace
