// The Hessian of entropic transport in the column potentials, diagonal - V'V, from the plan's larger entries.
//
// Entries that are left out stay on the diagonal. The matrix is then positive definite whatever is dropped, and with
// nothing kept its Newton step is a Sinkhorn step.
#pragma once

#include <cmath>
#include <numeric>

#include "arrays.h"

namespace {

using Doubles = std::vector<double>;

inline double dot(const Doubles& x, const Doubles& y) {
  Vector<double> total{};
  size_t at = 0;
  for (; at + kLanes<double> <= x.size(); at += kLanes<double>) total += load(&x[at]) * load(&y[at]);
  return std::inner_product(x.begin() + at, x.end(), y.begin() + at, sum_of(total));
}

template <class T>
class SparseHessian {
 public:
  void clear(int parts, Index columns) {
    parts_.resize(parts);
    for (Part& part : parts_) {
      part.ends.assign(1, 0);
      part.lone.assign(columns, 0);
      part.squares.assign(columns, 0);
    }
  }

  // Adds a row of V: `factor` times the exponentials of at least `least`. Each thread has its own part.
  ALWAYS_INLINE void add_row(int number, const T* exponentials, Index columns, T least, T factor) {
    Part& part = parts_[number];
    const size_t first = part.ends.back();
    if (part.entries.size() < first + columns) part.entries.resize(2 * (first + columns));
    Entry *begin = &part.entries[first], *end = begin;
    for_each_true<T>(
        columns, [&](Index at) { return load(exponentials + at) >= least; },
        [&](int32_t j) { *end++ = {j, exponentials[j] * factor}; });
    if (end == begin + 1) {
      part.lone[begin->column] += double{begin->value} * begin->value;  // such a row only lowers the diagonal
    } else {
      for (const Entry* entry = begin; entry != end; ++entry) part.squares[entry->column] += entry->value * entry->value;
      part.ends.push_back(first + (end - begin));
    }
  }

  // Solves (diagonal - V'V) x = residual by conjugate gradients, until `share` of the residual is left.
  Doubles solve(Doubles diagonal, Doubles residual, double share) {
    const size_t size = diagonal.size();
    Doubles x(size), inverse(size), scaled(size), direction(size), image(size);
    for (size_t j = 0; j < size; ++j) {
      double squares = 0;
      for (const Part& part : parts_) diagonal[j] -= part.lone[j], squares += part.squares[j];
      inverse[j] = diagonal[j] > squares ? 1 / (diagonal[j] - squares) : 0;
      direction[j] = inverse[j] * residual[j];
    }
    double energy = dot(residual, direction);
    const double goal = share * share * dot(residual, residual);
    for (size_t step = 0; step < std::min<size_t>(2 * size, kMostSteps); ++step) {
      multiply(diagonal, direction, image);
      const double curvature = dot(direction, image);
      if (!(curvature > 0)) break;
      const double length = energy / curvature;
      for (size_t j = 0; j < size; ++j) {
        x[j] += length * direction[j];
        residual[j] -= length * image[j];
        scaled[j] = inverse[j] * residual[j];
      }
      if (dot(residual, residual) <= goal) break;
      const double old_energy = std::exchange(energy, dot(residual, scaled));
      for (size_t j = 0; j < size; ++j) direction[j] = scaled[j] + energy / old_energy * direction[j];
    }
    return x;
  }

 private:
  static constexpr size_t kMostSteps = 1000;

  struct Entry {
    int32_t column;
    T value;
  };
  struct alignas(64) Part {
    std::vector<Entry> entries;
    std::vector<size_t> ends;  // of the rows among the entries, after a 0
    Doubles lone, squares, image;
  };

  void multiply(const Doubles& diagonal, const Doubles& x, Doubles& out) {
    size_t entries = 0;
    for (const Part& part : parts_) entries += part.ends.back();
    in_parallel(parts_.size(), threads_for(entries, parts_.size()), [&](int, Index first, Index last) {
      for (Part* part = &parts_[first]; part != parts_.data() + last; ++part) {
        part->image.assign(x.size(), 0);
        for (size_t row = 1; row < part->ends.size(); ++row) {
          const Entry *begin = &part->entries[part->ends[row - 1]], *end = &part->entries[0] + part->ends[row], *entry;
          double even = 0, odd = 0;  // two sums, so that each addition need not wait for the last
          for (entry = begin; entry + 1 < end; entry += 2) {
            even += entry[0].value * x[entry[0].column];
            odd += entry[1].value * x[entry[1].column];
          }
          const double sum = even + odd + (entry < end ? entry->value * x[entry->column] : 0);
          for (entry = begin; entry != end; ++entry) part->image[entry->column] += entry->value * sum;
        }
      }
    });
    for (size_t j = 0; j < x.size(); ++j) out[j] = diagonal[j] * x[j];
    for (const Part& part : parts_)
      for (size_t j = 0; j < x.size(); ++j) out[j] -= part.image[j];
  }

  std::vector<Part> parts_;
};

}  // namespace
