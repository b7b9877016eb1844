// One CTA's tile of a work item: its query rows, and where their results go.
#pragma once

#include "kernels/attention/common/softmax.h"
#include "kernels/common/fp8.h"
#include "params/attention_core.h"

namespace aiter_like {

// Zero, for a number that is never negative. The compiler cannot tell, so it leaves whatever this
// is added to inside the loop in which the number changes, and holds no registers for it meanwhile.
AL_DEVICE int opaque_zero(int number) { return number >> 31; }

// Where a row's results go: the output, or a partial result if its work tile is split.
struct RowOutput {
  void* values;
  float* lse;  // optional
  Sinks sink;  // optional
};

// With Params::kHasKvHeads the members of a CTA group take neighbouring KV heads, and otherwise
// neighbouring rows.
struct CtaTile : WorkItem {
  int member;  // of the CTA group
  int first;   // row of the tile, among the request's rows for this KV head
  int rows;    // of the tile that exist

  struct Query {
    int token, head;  // the token is within the request
  };

  struct RowResult {
    void* destination;  // null if there is no such row
    float factor;       // for the accumulated values
  };

  // The item's `head_set` is already the member's KV head.
  static AL_DEVICE CtaTile at(const AttentionCore& p, const WorkItem& item, int first, int member) {
    const int rows = min(item.tokens * p.group.divisor - first, p.schedule.shape.tile_rows);
    return {item, member, first, rows};
  }

  template <class Params>
  static AL_DEVICE CtaTile of(const Params& p, WorkItem item, int group_ctas) {
    const int member = blockIdx.x % group_ctas;
    if constexpr (!Params::kHasKvHeads)
      return at(p, item, item.first_row + member * p.schedule.shape.tile_rows, member);
    item.head_set = item.head_set * group_ctas + member;
    return at(p, item, uint32_t(item.first_row) / group_ctas, member);
  }

  static AL_DEVICE CtaTile read(const auto& p, int item) {
    return of(p, p.schedule.items[item], p.schedule.shape.group_ctas);
  }

  AL_DEVICE int kv_head() const { return head_set; }

  template <class Params>
  AL_DEVICE Query query(const Params& p, int row) const {
    const auto [token, head] = p.group.divmod(first + row);
    return {token, Params::kHasKvHeads ? kv_head() * p.group.divisor + head : head};
  }

  // Null if there is no such row.
  AL_DEVICE const char* query_address(const auto& p, int row) const {
    const auto [token, head] = query(p, row);
    return row < rows ? p.q.at(first_token + token, head) : nullptr;
  }

  // The key that a row's token stands at.
  AL_DEVICE int position(const auto& p, int row) const {
    return keys - tokens + query(p, row).token;
  }

  // Of a row that exists.
  template <class Params>
  AL_DEVICE RowOutput output(const Params& p, int row) const {
    const AttentionOutput& o = p.output;
    const auto [token, head] = query(p, row);
    if (partial < 0) {
      return {o.out.at(first_token + token, head),
              o.lse ? o.lse.at<float>(first_token + token, head) : nullptr, o.sinks.from(head)};
    }
    const int head_in_set = head - (kv_head() - member) * p.group.divisor;
    const int row_in_set =
        Params::kHasKvHeads ? token * p.requests.heads.divisor + head_in_set : first + row;
    const int at = partial * p.schedule.shape.partial_rows + row_in_set - first_row;
    return {o.partial_out + int64_t{at} * o.width, o.partial_lse + at, {nullptr, o.sinks.dtype}};
  }

  AL_DEVICE void* destination(const auto& p, int row) const {
    return row < rows ? output(p, row).values : nullptr;
  }

  // Stores a row's lse if `is_writer`.
  AL_DEVICE RowResult finish_row(const auto& p, int row, SoftmaxResult softmax,
                                 bool is_writer) const {
    if (row >= rows) return {nullptr, 0};
    const RowOutput to = output(p, row);
    const bool is_empty = softmax.lse == -kInfinity && partial < 0;
    if (is_writer && to.lse) *to.lse = is_empty ? p.output.empty_lse : softmax.lse;
    return {to.values, softmax.factor * share_beside_sink(to.sink, 0, softmax.lse)};
  }
};

template <int kCount>
AL_DEVICE Packed<fp8, kCount> quantize_output(const AttentionOutput& o,
                                              const Floats<kCount>& values, DType format) {
  const float factor = o.out_scale ? o.out_factor * fast_reciprocal(*o.out_scale) : o.out_factor;
  return to_fp8(values * factor, format);
}

// Whether a lane's i-th value lies within `width`, which is a multiple of 32 unless kIsAnyWidth.
template <class Layout, bool kIsAnyWidth>
AL_DEVICE bool is_within(int i, int width) {
  return kIsAnyWidth ? Layout::column(i) < width - Layout::lane_column()
                     : Layout::is_within(i, width);
}

// Stores the values that a lane holds of one row, from column `first` on. They lie in runs of
// Layout::kRun columns.
template <class Layout, bool kIsAnyWidth = false, int kCount>
AL_DEVICE void store_values(void* row, DType dtype, int first, int width,
                            const Floats<kCount>& values, float factor) {
  const auto store_as = [&]<class T>(T) {
    T* const mine = static_cast<T*>(row) + first + Layout::lane_column();
    AL_UNROLL
    for (int i = 0; i < kCount; i += Layout::kRun) {
      if (!is_within<Layout, kIsAnyWidth>(i, width - first)) break;
      Floats<Layout::kRun> run;
      AL_UNROLL
      for (int j = 0; j < Layout::kRun; ++j) run[j] = values[i + j] * factor;
      store(mine + Layout::column(i), narrow<T>(run));
    }
  };
  if (!row) return;
  dtype == DType::kBF16 ? store_as(bf16{}) : store_as(fp16{});
}

// The same for an fp8 output.
template <class Layout, bool kIsAnyWidth = false, int kCount>
AL_DEVICE void store_fp8_values(const AttentionOutput& o, void* row, int first, int width,
                                const Floats<kCount>& values, float factor) {
  struct alignas(Layout::kRun) Run {
    uint8_t bytes[Layout::kRun];
  };
  if (!row) return;
  const auto runs =
      bit_cast<Array<Run, kCount / Layout::kRun>>(quantize_output(o, values * factor, o.out.dtype));
  char* const mine = static_cast<char*>(row) + first + Layout::lane_column();
  AL_UNROLL
  for (int i = 0; i < kCount; i += Layout::kRun) {
    if (!is_within<Layout, kIsAnyWidth>(i, width - first)) break;
    *reinterpret_cast<Run*>(mine + Layout::column(i)) = runs[i / Layout::kRun];
  }
}

}  // namespace aiter_like
