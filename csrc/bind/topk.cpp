#include "params/topk.h"

#include "host/scores.h"

namespace aiter_like {
namespace {

constexpr int kOneBlockWidth = 16384;  // a block holds a row this long, and needs no scratch

AL_OP(top_k, const TensorView& input, int64_t k, bool sorted, int64_t tie_break,
      const OptionalTensor& lengths, const OptionalTensor& starts, const OptionalTensor& ends,
      const OptionalTensor& offsets, const OptionalTensor& page_table, int64_t page_size,
      const OptionalTensor& page_table_rows, const OptionalTensor& page_table_starts,
      const OptionalTensor& out_values, const TensorView& out_indices,
      const OptionalTensor& out_positions) {
  const auto [rows, width] = check(input).dims("rows", "width");
  TopKParams p{.input = scores(call, input)};
  call.require(tie_break >= 0 && tie_break <= 2, "tie_break must be 0, 1 or 2, got ", tie_break);
  call.require(!lengths || !ends, "give lengths or ends, not both");
  call.require(!offsets || !page_table, "give offsets or page_table, not both");
  call.require(k <= width || lengths || ends, "k must be at most ", width, ", got ", k);
  call.require(k <= kMaxScoreWidth, "k must be at most ", kMaxScoreWidth, ", got ", k);
  call.count("rows * ceil(k / 512)", rows * ceil_div(k, 512));
  check(out_indices).shape({rows, Dim("k", k)}).dtype(kIndexTypes).dense_rows().writable();
  if (out_values) check(*out_values).shape_of(out_indices).dtype_of(input).dense_rows().writable();
  if (out_positions)
    check(*out_positions).shape_of(out_indices).dtype_of(out_indices).dense_rows().writable();
  const auto by_row = [rows = rows](const OptionalTensor& numbers) {
    if (numbers) check(*numbers).shape({rows}).dtype(kIndexTypes);
    return indices(numbers);
  };
  p.starts = by_row(starts);
  p.lengths = by_row(ends ? ends : lengths);
  p.lengths_are_ends = ends.has_value();
  p.offsets = by_row(offsets);
  p.table_rows = by_row(page_table_rows);
  p.table_starts = by_row(page_table_starts);
  p.start_bound.size = width + 1;
  if (starts)
    p.start_bound.fault =
        call.fault(*starts, "holds a start outside the row; nothing was selected");
  if (ends) p.length_fault = call.fault(*ends, "holds an end past the row; the whole row was used");
  if (lengths)
    p.length_fault = call.fault(*lengths, "holds a length past the row; the whole row was used");
  const int64_t index_count = out_indices.dtype == DType::kI32 ? int64_t{1} << 31 : INT64_MAX;
  if (offsets) {
    p.index_bound = call.bound(*offsets, index_count,
                               "holds an offset that makes an index negative, or overflow "
                               "index_dtype; that index is -1");
  }
  if (page_table) {
    check(*page_table)
        .shape({page_table_rows ? any("tables") : rows, any("max_pages")})
        .dtype(kIndexTypes);
    p.table_bound = call.bound(page_table_rows ? *page_table_rows : *page_table,
                               call.count("tables", page_table->size(0)),
                               "holds a row past page_table; its indices are -1");
    check(*page_table).at_least(1, 1);
    call.require(page_size >= 1, "page_size must be at least 1, got ", page_size);
    p.page_size = FastDiv::by(call.count("page_size", page_size));
    p.page_bound = call.bound(*page_table, page_table->size(1),
                              "has no entry for a selected position; its index is -1");
    p.index_bound = call.bound(*page_table, index_count / page_size,
                               "holds a page whose slots overflow index_dtype; their index is -1");
  } else {
    call.require(page_size == 1, "page_size needs a page_table");
    call.require(!page_table_rows && !page_table_starts,
                 "page_table_rows and page_table_starts need a page_table");
  }
  if (k == 0) return;

  p.values = strided<1>(out_values);
  p.positions = strided<1>(out_positions);
  p.indices = strided<1>(out_indices);
  if (width > kOneBlockWidth) {
    const int64_t row_bytes = round_up(ceil_div(width.size, kMinTopKGroup) * sizeof(float), 16);
    p.maxima = {call.scratch(rows * row_bytes), {row_bytes}, DType::kF32};
  }
  p.page_table = strided<2>(page_table);
  p.k = k;
  p.sorted = sorted;
  p.prefer_last = tie_break == 2;
  launch(p, call.stream());
}

}  // namespace
}  // namespace aiter_like
