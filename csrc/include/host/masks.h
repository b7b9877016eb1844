// Checks of GQA's masks and biases, and scratch memory for their lists (params/masks.h).
#pragma once

#include <bit>

#include "host/schedule.h"
#include "params/masks.h"

namespace aiter_like {

// Sizes of a call that its masks must fit.
struct MaskDims {
  Dim batch, tokens, heads, kv_heads;
};

// `t` is [batch, heads, queries, columns], or with 3 axes [tokens, heads, columns].
inline QueryTable checked_table(const Call& call, const TensorView& t, const MaskDims& dims,
                                int64_t queries_each = 1) {
  const bool is_by_token = t.rank == 3;
  const int64_t heads = t.size(1), queries = t.size(is_by_token ? 0 : 2);
  check(t).dense_rows();
  check(t).require(is_by_token || t.size(0) == 1 || t.size(0) == dims.batch, "have 1 or ",
                   dims.batch, " entries on axis 0, got ", t.size(0));
  check(t).require(heads == 1 || heads == dims.kv_heads || heads == dims.heads, "have 1, ",
                   dims.kv_heads, " or ", dims.heads, " entries on axis 1, got ", heads);
  const auto stride = [&](int axis) {
    return t.size(axis) > 1 ? t.stride(axis) * t.item_bytes : 0;
  };
  const int64_t query_stride = stride(is_by_token ? 0 : 2);
  const bool is_repeated = is_by_token || (queries == 1 && queries_each == 1);
  return {{t.data, {is_by_token ? 0 : stride(0), stride(1), query_stride}, t.dtype},
          FastDiv::by(stride(1) ? dims.heads / heads : dims.heads.size),
          FastDiv::by(query_stride ? queries_each : kMaxCount),
          int(is_repeated ? kMaxCount : std::min(queries * queries_each, kMaxCount)),
          int(std::min<int64_t>(t.size(-1), kMaxKeys)),
          is_by_token,
          call.fault(t, "has fewer queries or keys than a request, whose output is wrong")};
}

inline QueryTable checked_bias(const Call& call, const TensorView& bias, const MaskDims& dims,
                               DType dtype) {
  check(bias).dtype({dtype, DType::kF32}).dims("batch", "heads", "queries", "keys");
  return checked_table(call, bias, dims);
}

inline Alibi checked_alibi(const TensorView& slopes, bool is_symmetric, const MaskDims& dims) {
  slopes.rank == 2 ? check(slopes).shape({dims.batch, dims.heads})
                   : check(slopes).shape({dims.heads});
  check(slopes).dtype({DType::kF32});
  return {broadcast_matrix(slopes), is_symmetric};
}

inline TreeMask checked_tree(const TensorView& tree, const MaskDims& dims) {
  check(tree).shape({dims.tokens, any("queries")}).dtype({DType::kBool});
  return {strided<2>(tree), int(std::min(tree.size(1), kMaxCount))};
}

// What the lists of a call's schedules have in common.
inline ListRunsParams checked_mask(const Call& call, const TensorView& mask, bool is_padded,
                                   const MaskDims& dims) {
  using enum DType;
  check(mask).require(mask.rank == 1 || mask.rank == 4,
                      "be flat, or have the 4 axes [batch, heads, queries, keys], got ", mask.rank);
  if (mask.rank == 4) {
    check(mask).dtype({kBool});
    return {.table = checked_table(call, mask, dims)};
  }
  check(mask).dtype({kBool, kU8}).contiguous();
  const bool is_packed = mask.dtype == kU8;
  return {.flat = {mask.data, mask.numel() * (is_packed ? 8 : 1), is_packed, is_padded,
                   call.fault(mask, "ends before a request's part does; that request was skipped"),
                   call.fault(mask,
                              "is longer than the requests' queries times keys, so the output is "
                              "wrong; uint8 means 8 entries in each byte, and bool one")}};
}

inline ListRunsParams checked_blocks(const Call& call, const TensorView& blocks,
                                     int64_t block_queries, int64_t block_keys,
                                     const MaskDims& dims) {
  call.require(block_queries > 0 && block_keys > 0, "block_size must be positive, got (",
               block_queries, ", ", block_keys, ")");
  blocks.rank == 3
      ? check(blocks).shape({dims.tokens, any("heads"), any("blocks")})
      : check(blocks).shape({any("batch"), any("heads"), any("query_blocks"), any("blocks")});
  check(blocks).dtype(kIndexTypes);
  const int64_t queries_each = blocks.rank == 3 ? 1 : std::min(block_queries, kMaxCount);
  return {.lists = {.is_sparse = true},
          .table = checked_table(call, blocks, dims, queries_each),
          .block_keys = int(std::min<int64_t>(block_keys, kMaxKeys))};
}

// Whether a group's KV head decides which keys it sees.
inline bool tells_heads_apart(const ListRunsParams& p) { return p.table.rows.byte_stride[1]; }

// Completes `p` for one schedule. No request has more than `most_keys`.
inline void allocate_lists(const Call& call, BumpAllocator& memory, ListRunsParams& p,
                           PlanParams& plan, FastDiv group, int64_t most_keys) {
  const Requests& all = p.requests = plan.requests;
  const ScheduleShape& shape = p.shape = plan.schedule.shape;
  RunLists& lists = p.lists;
  p.group = group, p.is_invariant = !plan.may_split;
  p.slots = all.batch ? ListHeaders::first_slot(all, shape, all.batch, all.tokens) : 0;
  p.headers.sets = tells_heads_apart(p) ? all.head_sets : 1;

  lists.queries_each = p.table ? p.table.queries_each : FastDiv::by(1);
  const int each = lists.queries_each.divisor, tokens = shape.tile_rows / group.divisor;
  const bool is_even = shape.tile_rows % group.divisor == 0;
  const bool shares_one = each >= all.tokens || (is_even && each % tokens == 0);
  lists.query_rows =
      shares_one ? 1 : std::bit_ceil(unsigned(ceil_div(tokens + (is_even ? -1 : 1), each) + 1));
  lists.head_rows = tells_heads_apart(p) && p.table.heads_each.divisor == 1 ? group.divisor : 1;
  const int64_t rows = lists.query_rows * lists.head_rows;

  constexpr int kTile = RunLists::kAlignment;
  if (lists.is_sparse) {
    const int unit = p.is_invariant ? kTile : kRunKeys;
    const int64_t block = round_up(p.block_keys, unit) + (p.block_keys % unit ? unit : 0);
    most_keys = std::min(most_keys, call.count("a tile's blocks", rows * p.table.columns) * block);
  } else {
    most_keys = p.table ? p.table.columns : kMaxKeys;
  }
  lists.most_runs = round_up(std::min<int64_t>(most_keys, kMaxKeys), kTile) / kRunKeys;

  // A flat mask's request has at most `per_token` rows of words for each of its tokens.
  const int64_t slots = call.count("the work tiles", int64_t{p.slots} * p.headers.sets);
  const int64_t per_token = ceil_div(group.divisor * (1 + rows), shape.tile_rows) + 2;
  p.capacity =
      call.count("the words of the mask's lists",
                 p.table ? slots * (1 + rows) * lists.most_runs
                         : per_token * (p.flat.entries + int64_t{kTile} * all.tokens) / kRunKeys);
  lists.words = memory.take<uint32_t>(p.capacity);
  p.headers.slots = memory.take<ListHeader>(slots);
  plan.lists = p.headers;
}

}  // namespace aiter_like
