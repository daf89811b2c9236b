// A sparse matrix's transpose times packed features, for one group of rows.
#pragma once

#include <numeric>

#include "product.h"

namespace {

// Rows that are summed together. At most 512, so that float holds a sum of int16 values exactly.
constexpr Index kGroupRows = 512;

struct Entry {
  int32_t target, row;
  float weight;
};

template <class Total, int Count>
ALWAYS_INLINE void add_to(Total* out, const Floats (&sums)[Count]) {
  UNROLL for (int c = 0; c < Count; ++c, out += kLanes<float>) {
    if constexpr (std::is_same_v<Total, float>) {
      store(out, load(out) + sums[c]);
    } else {
      for (Index lane = 0; lane < kLanes<float>; ++lane) out[lane] += sums[c][lane];
    }
  }
}

// Rows with entries in many classes are multiplied as a dense matrix, which is several times as fast an entry.
class SparseGroup {
 public:
  // `entries` are in the order of their rows. Those with a target below `classes` may go to the dense part.
  void assign(std::vector<Entry>& entries, Index classes) {
    const auto end_of_row = [&](auto begin) {
      return std::find_if(begin, entries.end(), [&](const Entry& entry) { return entry.row != begin->row; });
    };
    dense_rows_.clear();
    for (auto begin = entries.begin(), end = begin; begin != entries.end(); begin = end)
      if ((end = end_of_row(begin)) - begin >= std::max<Index>(16, classes / 3)) dense_rows_.push_back(begin->row);
    const Index depth = dense_rows_.size();
    dense_.assign(round_up(classes, kTileRows) * depth, 0);

    // The rest is put in the order of its targets, by a stable counting sort.
    starts_.assign(2 * classes + 1, 0);
    auto kept = entries.begin();
    Index slot = 0;
    for (const Entry entry : entries) {
      while (slot < depth && dense_rows_[slot] < entry.row) ++slot;
      if (slot < depth && dense_rows_[slot] == entry.row && entry.target < classes) {
        dense_[(entry.target / kTileRows * depth + slot) * kTileRows + entry.target % kTileRows] = entry.weight;
      } else {
        *kept++ = entry;
        ++starts_[entry.target + 1];
      }
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::vector<int32_t> next = starts_;
    sparse_.resize(starts_.back());
    std::for_each(entries.begin(), kept, [&](const Entry& entry) { sparse_[next[entry.target]++] = entry; });
  }

  // Adds columns [from, to) of each target's weighted sum: target j to row j of `first`, and K + j to that of `second`.
  template <class Operand>
  void add(Array<const Operand> features, Index from, Index to, Array<float> first, Array<double> second) const {
    for (Index j = 0; j < first.rows; ++j) {
      add_sparse(features, j, from, to, first.row(j));
      add_sparse(features, first.rows + j, from, to, second.row(j));
    }
    if (!dense_rows_.empty()) add_dense(features, from, to, first);
  }

 private:
  template <class Operand, class Total>
  void add_sparse(Array<const Operand> features, Index target, Index from, Index to, Total* out) const {
    constexpr int kVectors = std::min<Index>(8, kWidthStep / kLanes<float>);
    const Entry *begin = sparse_.data() + starts_[target], *end = sparse_.data() + starts_[target + 1];
    for (Index at = from; at < to && begin != end; at += kVectors * kLanes<float>) {
      Floats sums[kVectors] = {};
      for (const Entry* entry = begin; entry != end; ++entry) {
        const Operand* row = features.row(entry->row) + at;
        UNROLL for (int c = 0; c < kVectors; ++c) sums[c] += load_floats(row + c * kLanes<float>) * entry->weight;
      }
      add_to(out + at, sums);
    }
  }

  template <class Operand>
  void add_dense(Array<const Operand> features, Index from, Index to, Array<float> out) const {
    constexpr Index kStep = 2 * kLanes<float>;
    const Index depth = dense_rows_.size();
    Scratch<float> staged(depth * (to - from));  // [strips, depth, kStep]
    for (Index slot = 0; slot < depth; ++slot)
      for (Index at = 0; at < to - from; at += kLanes<float>)
        store(&staged[(at / kStep * depth + slot) * kStep + at % kStep], load_floats(features.row(dense_rows_[slot]) + from + at));
    for (Index j = 0; j < out.rows; j += kTileRows) {
      for (Index at = 0; at < to - from; at += kStep) {
        const float *weights = &dense_[j * depth], *strip = &staged[at * depth];
        Floats sums[kTileRows][2] = {};
        for (Index slot = 0; slot < depth; ++slot, weights += kTileRows, strip += kStep)
          UNROLL for (int i = 0; i < kTileRows; ++i) UNROLL for (int c = 0; c < 2; ++c)
            sums[i][c] += load(strip + c * kLanes<float>) * weights[i];
        UNROLL for (int i = 0; i < kTileRows; ++i) if (j + i < out.rows) add_to(out.row(j + i) + from + at, sums[i]);
      }
    }
  }

  std::vector<Entry> sparse_;
  std::vector<int32_t> starts_, dense_rows_;  // each target's first entry in sparse_; the rows of dense_
  std::vector<float> dense_;                  // [classes / kTileRows, dense rows, kTileRows]
};

}  // namespace
