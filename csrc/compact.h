// Scores in little memory: each row's largest entries, and the mean of the others. See backends/compact.py.
#pragma once

#include "arrays.h"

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

// The way back, and the rows `whole_rows` [W], which were kept as `whole` [W, K].
void expand_scores(Array<const int64_t> rows, Array<const float> values, Array<const int32_t> classes,
                   Array<const float> rest, Array<const int64_t> whole_rows, Array<const float> whole,
                   Array<float> scores, int threads) {
  const Index parts = threads_for(scores.rows * scores.columns, threads);
  in_parallel(parts, parts, [&](int part, Index, Index) {
    for (Index r = rows.columns * part / parts; r < rows.columns * (part + 1) / parts; ++r) {
      float* row = scores.row(rows[r]);
      std::fill_n(row, scores.columns, rest[r]);
      for (Index at = 0; at < values.columns; ++at) row[classes.row(r)[at]] = values.row(r)[at];
    }
    for (Index r = whole_rows.columns * part / parts; r < whole_rows.columns * (part + 1) / parts; ++r)
      std::copy_n(whole.row(r), scores.columns, scores.row(whole_rows[r]));
  });
}

}  // namespace
