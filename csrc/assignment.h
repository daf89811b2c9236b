// The exact assignment by shortest augmenting paths (Jonker and Volgenant). Its twin is in backends/reference.py.
#pragma once

#include <numeric>

#include "arrays.h"

namespace {

// Writes to `partners` [N] the column of each row in the cheapest one-to-one matching under cost [N, N].
// It takes O(N^3) steps at most, whatever the cost holds; entries that are not finite count as 0.
template <class T>
void assign(Array<const T> cost, Array<int64_t> partners) {
  using V = Vector<T>;
  using Number = Scalar<Mask<V>>;
  [[maybe_unused]] const FlushSubnormals flush;
  const Index size = cost.rows;
  constexpr T kFar = std::numeric_limits<T>::max() / 8 / (1 << 20);  // sums of such costs stay finite
  const auto finite = [](V value) { return magnitude(value) < kFar ? value : V{}; };

  // A column's price starts at its least cost. A `closed` column's is -inf in `open_prices`, so no path re-enters it.
  Scratch<T> prices = padded(size, kInfinity<T>), open_prices, distances = prices, reached(size);
  for (Index i = 0; i < size; ++i)
    for_each_vector(cost.row(i), size, T(0),
                    [&](Index at, V value) { store(&prices[at], smaller(load(&prices[at]), finite(value))); });
  std::fill(prices.begin() + size, prices.end(), -kInfinity<T>);
  Scratch<Number> owners = padded<Number>(size, -1), came_from = owners;  // rows, and for each column the row before
  std::vector<Index> closed;

  for (Index start = 0; start < size; ++start) {
    open_prices = prices;
    std::fill(distances.begin(), distances.end(), kInfinity<T>);
    closed.clear();
    Index row = start, column;
    T offset = 0, nearest;
    for (;;) {  // Dijkstra from row `start`, until it reaches a free column
      V least = splat(kInfinity<T>);
      for_each_vector(cost.row(row), size, T(0), [&](Index at, V value) {
        const V through = finite(value) - load(&open_prices[at]) + offset, known = load(&distances[at]);
        store(&came_from[at], through < known ? splat<Number>(row) : load(&came_from[at]));
        store(&distances[at], smaller(through, known));
        least = smaller(least, smaller(through, known));
      });
      nearest = smallest_of(least);
      column = -1;
      for_each_true<T>(
          size, [&](Index at) { return load(&distances[at]) == nearest; },
          [&](int32_t j) { column = column < 0 || (owners[column] >= 0 && owners[j] < 0) ? j : column; });
      if (owners[column] < 0) break;
      closed.push_back(column);
      reached[column] = nearest;
      distances[column] = kInfinity<T>;
      open_prices[column] = -kInfinity<T>;
      row = owners[column];
      offset = nearest - (finite(splat(cost.row(row)[column]))[0] - prices[column]);
    }
    for (Index j : closed) prices[j] += reached[j] - nearest;
    do {  // each row on the path moves on to the column that it led to
      row = owners[column] = came_from[column];
      column = std::exchange(partners[row], column);
    } while (row != start);
  }
}

}  // namespace
