// The row softmax that every kernel shares.
#pragma once

#include "arrays.h"

namespace {

template <class T>
struct RowSoftmax {
  T peak;  // the row's largest logit
  T sum;   // of exp(logit - peak)
};

// Writes exp(logit - peak) to `out`, where logit = (row - shift) scale + offsets.
// `offsets` and `out` are whole vectors, and the offsets end in -inf.
template <class T>
ALWAYS_INLINE RowSoftmax<T> exponentiate_row(const T* row, Index length, const T* offsets, T* out, T shift = 0,
                                             T scale = 1) {
  Vector<T> peaks = splat(std::numeric_limits<T>::lowest()), sums{};
  for_each_vector(row, length, shift, [&](Index at, Vector<T> value) {
    value = (value - shift) * scale + load(offsets + at);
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
