// One row of top-k's two outputs.
#pragma once

#include "kernels/topk/score_row.h"
#include "params/topk.h"

namespace aiter_like {

// The scores of a row that compete. Positions count from the first.
AL_DEVICE ScoreRow candidates(const TopKParams& p, int index) {
  ScoreRow row = ScoreRow::of(p.input, index);
  const int64_t start = p.starts ? p.starts[index] : 0;
  const int64_t given = p.lengths ? p.lengths[index] : 0;
  if (!p.start_bound.holds(start)) return {row.data, row.dtype, 0};
  row.data += start * (row.dtype == DType::kF32 ? 4 : 2);
  row.length -= start;
  if (p.lengths) {
    const int64_t before = p.lengths_are_ends ? start : 0;
    if (given > before + row.length)
      p.length_fault.report();
    else
      row.length = given < before ? 0 : given - before;
  }
  return row;
}

class TopKResult {
 public:
  static constexpr int kBatch = 4;  // results that a thread writes at once

  // Deals `count` results out to the block, and calls `take(ranks, positions)` for each batch.
  template <class PositionOf, class Take>
  static AL_DEVICE void each_batch(int count, int first_rank, PositionOf position_of, Take take) {
    AL_NO_UNROLL
    for (int start = threadIdx.x; start < count; start += kBatch * blockDim.x) {
      Array<int, kBatch> ranks, positions;
      AL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int next = start + i * blockDim.x, item = next < count ? next : start;
        ranks[i] = first_rank + item;  // a short batch repeats its first item
        positions[i] = position_of(item);
      }
      take(ranks, positions);
    }
  }

  AL_DEVICE TopKResult(const TopKParams& p, int row, const ScoreRow& scores)
      : p_(p),
        row_(row),
        input_(scores.data),
        values_(p.values.at(row)),
        indices_(p.indices.at(row)) {}

  // Between the selection and the end of a sort, the indices hold bare positions.
  AL_DEVICE int position(int rank) const {
    return reinterpret_cast<const int32_t*>(indices_)[rank << is_wide()];
  }

  template <class Index, int kCount>
  AL_DEVICE void set_indices(Array<int, kCount> ranks, Array<Index, kCount> indices) const {
    set(indices_, ranks, indices);
  }

  // Position -1 is the filler. A batch shares its branches, and has all its loads in flight at
  // once.
  template <int kCount>
  AL_DEVICE void finish(Array<int, kCount> ranks, Array<int, kCount> positions) const {
    if (p_.values && p_.values.dtype == DType::kF32) {
      copy_values(ranks, positions, 0xFF800000u);
    } else if (p_.values) {
      copy_values(ranks, positions, uint16_t(p_.values.dtype == DType::kBF16 ? 0xFF80 : 0xFC00));
    }
    if (p_.positions) set(p_.positions.at(row_), ranks, positions);
    if (!p_.page_table && !p_.offsets) return set_indices(ranks, positions);
    const int64_t table = p_.table_rows ? p_.table_rows[row_] : row_;
    const Indices& firsts = p_.page_table ? p_.table_starts : p_.offsets;
    const uint64_t first = firsts ? firsts[row_] : 0;
    Array<int64_t, kCount> slots;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i)
      slots[i] = positions[i] < 0 ? -1 : translated(table, first, positions[i]);
    set_indices(ranks, slots);
  }

  AL_DEVICE void set_index(int rank, int index) const { set_indices<int, 1>({rank}, {index}); }
  AL_DEVICE void finish_one(int rank, int position) const { finish<1>({rank}, {position}); }

 private:
  AL_DEVICE bool is_wide() const { return p_.indices.dtype == DType::kI64; }

  template <class T, class Item, int kCount>
  static AL_DEVICE void scatter(char* row, Array<int, kCount> ranks, Array<Item, kCount> items) {
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) reinterpret_cast<T*>(row)[ranks[i]] = items[i];
  }

  template <class Index, int kCount>
  AL_DEVICE void set(char* row, Array<int, kCount> ranks, Array<Index, kCount> indices) const {
    is_wide() ? scatter<int64_t>(row, ranks, indices) : scatter<int32_t>(row, ranks, indices);
  }

  template <class Bits, int kCount>
  AL_DEVICE void copy_values(Array<int, kCount> ranks, Array<int, kCount> positions,
                             Bits minus_infinity) const {
    Array<Bits, kCount> values;
    AL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] =
          positions[i] < 0 ? minus_infinity : reinterpret_cast<const Bits*>(input_)[positions[i]];
    }
    scatter<Bits>(values_, ranks, values);
  }

  // `first` is the row's offset, or its first entry in its row of the page table.
  AL_DEVICE int64_t translated(int64_t table, uint64_t first, int position) const {
    if (!p_.page_table)
      return p_.index_bound.holds(first + position) ? int64_t(first + position) : -1;
    const auto [entry, offset] = p_.page_size.divmod(position);
    if (!p_.table_bound.holds_unless_padding(table) || !p_.page_bound.holds(first + entry))
      return -1;
    const int64_t page =
        load_index(p_.page_table.at(int(table), int(first + entry)), p_.page_table.dtype);
    return p_.index_bound.holds_unless_padding(page) ? page * p_.page_size.divisor + offset : -1;
  }

  const TopKParams& p_;
  int row_;
  const char* input_;
  char *values_, *indices_;
};

}  // namespace aiter_like
