// GQA's masks and biases that come as tensors.
//
// Main loops never read a bool mask or a list of blocks. A kernel before the plan turns either into
// a list for each work tile, of the runs of 32 keys that some row sees, and a word of bits for each
// of those and each row that may differ. In words, with `pitch` runs at most:
//
//   [pitch]        each run's first key, plus 1 unless all rows see all of its keys
//   [rows, pitch]  the bits: by place in the list if `is_sparse`, and otherwise by key
#pragma once

#include "params/attention_core.h"

namespace aiter_like {

// A tensor with a row for each query and head, which neighbours may share.
struct QueryTable {
  Strided<3> rows;  // [batch, heads, queries]
  FastDiv heads_each, queries_each;
  int queries, columns;  // that a request may have, and that a row has
  bool is_by_token;      // `rows` counts the batch's tokens in place of a request's queries
  Fault too_small;

  AL_HOST_DEVICE explicit operator bool() const { return heads_each.divisor; }

  AL_HOST_DEVICE const char* row(const WorkItem& item, int token, int head) const {
    return rows.at(item.request, heads_each.div(head),
                   is_by_token ? item.first_token + token : queries_each.div(token));
  }
};

// Each request's [queries, keys], one after another. Packed requests start on a byte.
struct FlatMask {
  const char* data;
  int64_t entries;
  bool is_packed;
  bool is_padded;  // it may go on after the last request
  Fault too_short, too_long;
};

struct RunLists {
  static constexpr int kAlignment = 128;  // in keys: every kernel's tile divides it

  uint32_t* words;  // null without a mask or blocks
  int most_runs;
  FastDiv queries_each;  // that share their bits
  int query_rows;        // a power of two: how many of those a work tile may touch
  int head_rows;         // the group, if its heads differ; else 1
  bool is_sparse;

  AL_HOST_DEVICE int pitch(int keys) const {
    const int runs = round_up(uint32_t(keys), kAlignment) / kRunKeys;
    return runs < most_runs ? runs : most_runs;
  }

  // Of a request's query, and a head within its group.
  AL_HOST_DEVICE int row(int token, int head) const {
    return (queries_each.div(token) & (query_rows - 1)) * head_rows + (head_rows > 1 ? head : 0);
  }
};

struct ListRunsParams {
  Requests requests;
  ScheduleShape shape;
  FastDiv group;
  ListHeaders headers;
  int slots;
  RunLists lists;
  int capacity;      // of `lists.words`
  QueryTable table;  // of bools, or if the lists are sparse of blocks
  int block_keys;
  FlatMask flat;      // in place of `table`
  bool is_invariant;  // a tile of keys is listed whole, so that it does not depend on other rows
};

// Which of its own request's queries a token sees. Longer requests than `columns` have no tree.
struct TreeMask {
  Strided<2> entries;  // [tokens, columns], bool
  int columns;
};

struct Alibi {
  Strided<2> slopes;  // [batch, heads], fp32
  bool is_symmetric;
};

void launch(const ListRunsParams& params, const Stream& stream);

}  // namespace aiter_like
