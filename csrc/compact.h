// Scores in little memory: each row's largest entries, and the mean of the others. See backends/compact.py.
#pragma once

#include "sinkhorn.h"

namespace {

// For rows `rows` [R] of scores [N, K], none of them negative: writes the M largest to `values` and `classes` [R, M],
// and the mean of the others to `rest` [R]. M is less than K.
void keep_largest(Array<const float> scores, Array<const int64_t> rows, Array<float> values, Array<int32_t> classes,
                  Array<float> rest, int threads) {
  const Index columns = scores.columns, wanted = values.columns;
  in_parallel(rows.columns, threads_for(rows.columns * columns, threads), [&](int, Index begin, Index end) {
    Scratch<int32_t> bits = padded<int32_t>(columns, -1);  // floats that are not negative order as their bits do
    for (Index r = begin; r < end; ++r) {
      const float* row = scores.row(rows[r]);
      std::memcpy(bits.data(), row, columns * sizeof(float));
      // Bisection: at least M entries reach `low`, and fewer reach `high`.
      int32_t low = 0, high = std::numeric_limits<int32_t>::max();
      for (Index reaching = columns; reaching > wanted && high - low > 1;) {
        const int32_t middle = low + (high - low) / 2;
        Ints counts{};
#pragma GCC unroll 4
        for (Index at = 0; at < columns; at += kLanes<float>) counts -= load(&bits[at]) > middle - 1;
        if (const Index count = sum_of(counts); count >= wanted) {
          low = middle, reaching = count;
        } else {
          high = middle;
        }
      }
      Index kept = 0;
      const auto keep = [&](int32_t j) {
        if (kept < wanted) values.row(r)[kept] = row[j], classes.row(r)[kept++] = j, bits[j] = -1;
      };
      for_each_true<float>(columns, [&](Index at) { return load(&bits[at]) > low; }, keep);
      if (kept < wanted) for_each_true<float>(columns, [&](Index at) { return load(&bits[at]) == low; }, keep);
      Floats others{};
      for (Index at = 0; at < columns; at += kLanes<float>) others += (Floats)larger(load(&bits[at]), Ints{});
      rest[r] = sum_of(others) / (columns - wanted);
    }
  });
}

ALWAYS_INLINE void expand_row(Array<const float> values, Array<const int32_t> classes, Array<const float> rest, Index r,
                              float* row, Index columns) {
  std::fill_n(row, columns, rest[r]);
  for (Index at = 0; at < values.columns; ++at) row[classes.row(r)[at]] = values.row(r)[at];
}

// The way back, and the rows `whole_rows` [W], which were kept as `whole` [W, K].
void expand_scores(Array<const int64_t> rows, Array<const float> values, Array<const int32_t> classes,
                   Array<const float> rest, Array<const int64_t> whole_rows, Array<const float> whole,
                   Array<float> scores, int threads) {
  const Index parts = threads_for(scores.rows * scores.columns, threads);
  in_parallel(parts, parts, [&](int part, Index, Index) {
    for (Index r = rows.columns * part / parts; r < rows.columns * (part + 1) / parts; ++r)
      expand_row(values, classes, rest, r, scores.row(rows[r]), scores.columns);
    for (Index r = whole_rows.columns * part / parts; r < whole_rows.columns * (part + 1) / parts; ++r)
      std::copy_n(whole.row(r), scores.columns, scores.row(whole_rows[r]));
  });
}

// `sweep` on compacted rows, in M steps a row. A row of the plan is a multiple of e^potentials, which all rows share,
// plus what its kept entries have beyond that. No kept score is under `rest`, so no term is negative.
bool sweep_compact(Array<const float> values, Array<const int32_t> classes, Array<const float> rest,
                   Array<const float> potentials, Array<const float> previous, Array<float> peaks, Array<float> sums,
                   Array<float> masses, float tolerance, bool first, int threads) {
  const Index columns = potentials.columns, kept = values.columns;
  const Scratch<float> offsets = padded_copy(potentials.data, columns, -kInfinity<float>);
  const float top = *std::max_element(offsets.begin(), offsets.end());
  Scratch<float> shared(offsets.size());
  double shared_sum = 0;
  for (Index j = 0; j < columns; ++j) shared_sum += shared[j] = std::exp(offsets[j] - top);
  Movement<float> movement(potentials, previous, tolerance, first);
  std::vector<Scratch<double>> parts(threads_for(values.rows * kept, threads), Scratch<double>(columns));
  in_parallel(values.rows, parts.size(), [&](int part, Index begin, Index end) {
    Scratch<float> gathered = padded(kept, -kInfinity<float>), extras(gathered.size()), row(columns);
    double* const mass = parts[part].data();
    double multiples = 0;
    for (Index r = begin; r < end; ++r) {
      const int32_t* const own = classes.row(r);
      for (Index at = 0; at < kept; ++at) gathered[at] = offsets[own[at]];
      Floats largest = splat(rest[r] + top), total{};
      for_each_vector(values.row(r), kept, 0.0f, [&](Index at, Floats value) { largest = larger(largest, value + load(&gathered[at])); });
      const float peak = largest_of(largest), multiple = std::exp(rest[r] + top - peak);
      for_each_vector(values.row(r), kept, 0.0f, [&](Index at, Floats value) {
        Floats pair[] = {value + load(&gathered[at]) - peak, rest[r] + load(&gathered[at]) - peak};
        exponentiate(pair);
        store(&extras[at], pair[0] - pair[1]);
        total += pair[0] - pair[1];
      });
      const float sum = sum_of(total) + multiple * shared_sum, share = 1 / sum;
      for (Index at = 0; at < kept; ++at) mass[own[at]] += extras[at] * share;
      multiples += multiple * share;
      if (movement.depends_on(share)) {
        expand_row(values, classes, rest, r, row.data(), columns);
        const auto now = [&](Index at, Floats value) { return exponential(value + load(&offsets[at]) - peak) * share; };
        movement.compare(row.data(), peaks[r], sums[r], now);
      }
      peaks[r] = peak;
      sums[r] = sum;
    }
    for (Index j = 0; j < columns; ++j) mass[j] += multiples * shared[j];
  });
  add_parts(parts, masses.data, columns);
  return movement.seen();
}

}  // namespace
