// Log-domain Sinkhorn steps on a matrix of scores. With column potentials g, the plan is
// T_ij = exp(scores_ij + g_j - peak_i) / sum_i, where peak_i and sum_i make row i add up to 1.
#pragma once

#include <atomic>
#include <cmath>

#include "softmax.h"

namespace {

// out_j = log sum_i exp(scores_ij - peaks_i), exact for a column whose entries would all underflow.
template <class T>
void log_column_sums(Array<const T> scores, Array<const T> peaks, Array<T> out, int threads) {
  constexpr Index kGroup = 16;  // rows that share one update of the running maxima
  const Index columns = scores.columns;
  const int parts = threads_for(scores.rows * columns, threads);
  std::vector<Scratch<T>> maxima(parts), sums(parts);
  in_parallel(scores.rows, parts, [&](int part, Index begin, Index end) {
    Scratch<T> top = padded(columns, std::numeric_limits<T>::lowest()), next = top;
    Scratch<T> sum = padded<T>(columns, 0), recent = sum;
    for (Index first = begin; first < end; first += kGroup) {
      const auto for_each_entry = [&](auto visit) {
        for (Index i = first; i < std::min(first + kGroup, end); ++i)
          for_each_vector(scores.row(i), columns, T(0), [&](Index at, Vector<T> value) { visit(at, value - peaks[i]); });
      };
      for_each_entry([&](Index at, Vector<T> value) { store(&next[at], larger(load(&next[at]), value)); });
      for_each_entry([&](Index at, Vector<T> value) {
        store(&recent[at], load(&recent[at]) + exponential(value - load(&next[at])));
      });
      for (Index at = 0; at < columns; at += kLanes<T>) {
        store(&sum[at], load(&sum[at]) * exponential(load(&top[at]) - load(&next[at])) + load(&recent[at]));
        store(&top[at], load(&next[at]));
        store(&recent[at], Vector<T>{});
      }
    }
    maxima[part] = std::move(top);
    sums[part] = std::move(sum);
  });
  for (Index j = 0; j < columns; ++j) {
    T top = maxima[0][j], sum = 0;
    for (int part = 1; part < parts; ++part) top = std::max(top, maxima[part][j]);
    for (int part = 0; part < parts; ++part) sum += sums[part][j] * std::exp(maxima[part][j] - top);
    out[j] = top + std::log(sum);
  }
}

// A round in one pass over the matrix: each row is exponentiated, as by RowSoftmax, then scaled and added to the column
// sums while it is in cache. scale_row(part, i, row) returns the row's factor.
template <class T, class Mass, class ScaleRow>
ALWAYS_INLINE void sum_scaled_rows(Array<const T> matrix, const T* offsets, int part_count, Mass* masses,
                                   ScaleRow scale_row, const T* shifts = nullptr, T scale = 1) {
  const Index columns = matrix.columns;
  std::vector<Scratch<double>> parts(part_count);
  in_parallel(matrix.rows, part_count, [&](int part, Index begin, Index end) {
    ColumnSums<T> sums(columns);
    const auto add_row = [&](Index i, const typename RowSoftmax<T>::Row& row) {
      const T factor = scale_row(part, i, row);
      for (Index at = 0; at < columns; at += kLanes<T>) sums.add(at, load(row.exponentials + at) * factor);
      sums.end_row();
    };
    RowSoftmax<T>{columns}(matrix, begin, end, offsets, add_row, shifts, scale);
    parts[part] = sums.finish();
  });
  add_parts(parts, masses, columns);
}

// The classifier's round: scales each row to 1 under `potentials`, and writes the column sums to `masses` [K].
// `peaks` and `sums` [N] hold the rows' scaling under `previous`, and are updated.
// Returns whether any entry of the plan moved by `tolerance`.
template <class T>
bool sweep(Array<const T> scores, Array<const T> potentials, Array<const T> previous, Array<T> peaks, Array<T> sums,
           Array<T> masses, T tolerance, bool first, int threads) {
  const Index columns = scores.columns;
  const Scratch<T> offsets = padded_copy(potentials.data, columns, -kInfinity<T>);
  const Scratch<T> old_offsets = padded_copy(previous.data, columns, -kInfinity<T>);
  // Between two plans with rows of sum 1, no entry moves by more than (1 - its row's largest) (e^(range of steps) - 1).
  T low = kInfinity<T>, high = -low;
  for (Index j = 0; j < columns; ++j) low = std::min(low, potentials[j] - previous[j]), high = std::max(high, potentials[j] - previous[j]);
  const T steady_share = tolerance > 1 ? 0 : first || !(high - low < 10) ? 2 : 1 - tolerance / std::expm1(high - low);
  std::atomic<bool> moved = false;
  const int parts = threads_for(scores.rows * columns, threads);
  sum_scaled_rows(scores, offsets.data(), parts, masses.data, [&](int, Index i, const auto& row) {
    const T share = 1 / row.sum;
    // One entry settles the question, so only the last round pays for the old plan.
    if (!(share > steady_share) && !moved.load(std::memory_order_relaxed)) {
      const T old_share = 1 / sums[i];
      Vector<T> change{};
      for_each_vector(scores.row(i), columns, T(0), [&](Index at, Vector<T> value) {
        const Vector<T> old = exponential(value + load(&old_offsets[at]) - peaks[i]) * old_share;
        change = larger(change, magnitude(load(row.exponentials + at) * share - old));
      });
      if (largest_of(change) >= tolerance) moved = true;
    }
    peaks[i] = row.peak;
    sums[i] = row.sum;
    return share;
  });
  return moved;
}

// Adds up `parts` [any, K] into `masses`. If `goes_on`, also keeps the potentials in `previous` and moves them so that
// the columns meet their targets, as far as +-bound allows.
void rescale(Array<const float> parts, Array<const float> log_targets, Array<const float> bound, Array<float> potentials,
             Array<float> previous, Array<float> masses, float least_mass, bool goes_on) {
  for (Index j = 0; j < parts.columns; ++j) {
    masses[j] = 0;
    for (Index part = 0; part < parts.rows; ++part) masses[j] += parts.row(part)[j];
    if (!goes_on) continue;
    previous[j] = potentials[j];
    const float step = log_targets[j] - std::log(std::max(masses[j], least_mass));
    potentials[j] = std::clamp(potentials[j] + step, -bound[0], bound[0]);
  }
}

}  // namespace
