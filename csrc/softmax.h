// The row softmax that every kernel shares.
#pragma once

#include "arrays.h"

namespace {

template <class T>
struct RowSoftmax {
  T peak;  // the row's largest logit
  T sum;   // of exp(logit - peak)
};

// Writes exp(scale row + offsets - peak) to `out`. `offsets` and `out` are whole vectors; offsets end in -inf.
template <class T>
ALWAYS_INLINE RowSoftmax<T> exponentiate_row(const T* row, Index length, T scale, const T* offsets, T* out) {
  Vector<T> peaks = splat(std::numeric_limits<T>::lowest()), sums{};
  for_each_vector(row, length, T(0), [&](Index at, Vector<T> value) {
    value = value * scale + load(offsets + at);
    store(out + at, value);
    peaks = larger(peaks, value);
  });
  const T peak = largest_of(peaks);
  for (Index at = 0; at < length; at += kLanes<T>) {
    const Vector<T> value = exponential(load(out + at) - peak);
    store(out + at, value);
    sums += value;
  }
  return {peak, sum_of(sums)};
}

// The first position of the peak, given exponentiate_row's output, in which it is 1.
ALWAYS_INLINE int32_t first_peak(const float* exponentials, Index length) {
  Ints first = splat(static_cast<int32_t>(length - 1));
  for (Index at = 0; at < length; at += kLanes<float>) {
    const Ints positions = lane_numbers<float>() + static_cast<int32_t>(at);
    first = smaller(first, load(exponentials + at) >= 1.0f ? positions : first);
  }
  return smallest_of(first);
}

}  // namespace
