// Turns a bool mask, or lists of key blocks, into each work tile's list of runs (params/masks.h).
//
// A block takes one work tile, and its keys in windows of a bit for each run and a word for each
// thread. A bool mask is read once, which bounds it. Blocks cost in proportion to their number.
#pragma once

#include "kernels/attention/common/request.h"
#include "kernels/common/packed.h"
#include "kernels/common/reduce.h"
#include "kernels/common/scan.h"
#include "params/masks.h"

namespace aiter_like {

struct ListRuns {
  using Params = ListRunsParams;
  static constexpr int kThreads = 256, kWindowRuns = 32 * kThreads;

  struct Shared {
    uint32_t is_listed[kThreads];  // a bit for each run of the window
    int listed_before[kThreads];
    int sums[kThreads / kWaveSize];
  };

  static void launch(const Params& p, const Stream& stream) {
    launch_kernel<ListRuns>({p.slots * p.headers.sets}, p, stream);
  }

  // A bit for each of `count` bools, up to 32.
  static AL_DEVICE uint32_t pack_bools(const uint8_t* bools, int count, bool is_first) {
    const uint32_t skew = reinterpret_cast<uintptr_t>(bools) % 16, shift = skew % 4 * 8;
    Array<uint32_t, 8> words;
    uint32_t bits = 0;
    if (skew == 0 && count >= 32) {
      words = bit_cast<Array<uint32_t, 8>>(load<32>(bools));
    } else if (!is_first && count >= 36) {
      const uint32_t* const aligned = reinterpret_cast<const uint32_t*>(bools - skew % 4);
      AL_UNROLL
      for (int i = 0; i < 8; ++i) words[i] = (uint64_t{aligned[i + 1]} << 32 | aligned[i]) >> shift;
    } else {
      AL_UNROLL
      for (int i = 0; i < 32; ++i) bits |= uint32_t{i < count && bools[i]} << i;
      return bits;
    }
    AL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32_t ones = (((words[i] & 0x7F7F7F7F) + 0x7F7F7F7F) | words[i]) >> 7 & 0x01010101;
      bits |= ones * 0x10204080 >> 28 << 4 * i;
    }
    return bits;
  }

  // Up to 32 of the `count` bits from the `first` on.
  static AL_DEVICE uint32_t take_bits(const uint8_t* bytes, int64_t first, int count) {
    uint64_t bits = 0;
    AL_UNROLL
    for (int i = 0; i < 5; ++i) {
      if (i * 8 < first % 8 + count) bits |= uint64_t{bytes[first / 8 + i]} << 8 * i;
    }
    return bits >> first % 8 & KeyRange<false>{0, count}.bits_from(0);
  }

  struct WorkTile {
    const Params& p;
    Shared& shared;
    WorkItem item;
    int64_t flat_start = 0;  // of the request's entries
    uint32_t* list = nullptr;
    int pitch = 0, first_query = 0, rows = 0;  // those that may differ
    int runs = 0;

    struct Row {
      int token, head;
      uint32_t* words;
    };

    AL_DEVICE Row row(int i) const {
      const int token = (first_query + i / p.lists.head_rows) * p.lists.queries_each.divisor;
      const int head = i % p.lists.head_rows;
      return {token, item.head_set * p.group.divisor + head,
              list + (1 + p.lists.row(token, head)) * pitch};
    }

    // Calls `use(row, run, bits)` for the parts of the rows' blocks among these runs.
    AL_DEVICE void for_each_block(int first_run, int end_run, auto use) const {
      const int64_t end_key = min(end_run * kRunKeys, item.keys);
      for (int i = threadIdx.x; i < rows * p.table.columns; i += kThreads) {
        const Row mine = row(i / p.table.columns);
        const DType dtype = p.table.rows.dtype;
        const char* const blocks = p.table.row(item, mine.token, mine.head);
        const int64_t block =
            load_index(blocks + i % p.table.columns * (dtype == DType::kI64 ? 8 : 4), dtype);
        if (block < 0 || block >= end_key || block * p.block_keys >= end_key) continue;
        const int begin = block * p.block_keys;
        const KeyRange<true> keys{begin, min(begin + p.block_keys, int(end_key))};
        for (int run = max(begin / kRunKeys, first_run); run * kRunKeys < keys.end; ++run)
          use(mine, run, keys.bits_from(run * kRunKeys));
      }
    }

    // The same for a bool mask, in whose rows every run has a word.
    AL_DEVICE void for_each_word(int first_run, int end_run, auto use) const {
      const uint32_t width = end_run - first_run;
      for (uint32_t i = threadIdx.x; i < rows * width; i += kThreads) {
        const Row mine = row(i / width);
        const int run = first_run + i % width, key = run * kRunKeys, count = item.keys - key;
        const int64_t at = flat_start + int64_t{mine.token} * item.keys + key;
        const char* const bools =
            p.table ? p.table.row(item, mine.token, mine.head) + key : p.flat.data + at;
        use(mine, run,
            count <= 0 ? 0
            : p.flat.is_packed
                ? take_bits(reinterpret_cast<const uint8_t*>(p.flat.data), at, min(count, 32))
                : pack_bools(reinterpret_cast<const uint8_t*>(bools), count, key == 0));
      }
    }

    // If whole tiles are listed, both bounds are multiples of 4.
    AL_DEVICE void list_window(int first_run, int end_run) {
      shared.is_listed[threadIdx.x] = 0;
      sync_block();
      const auto mark = [&](const Row& mine, int run, uint32_t bits) {
        if (!p.lists.is_sparse) mine.words[run] = bits;
        uint32_t& word = shared.is_listed[(run - first_run) / 32];
        const uint32_t own =
            p.is_invariant ? 15u << (run - first_run & 28) : 1u << (run - first_run & 31);
        if (bits) atomicOr(&word, own);
      };
      p.lists.is_sparse ? for_each_block(first_run, end_run, mark)
                        : for_each_word(first_run, end_run, mark);
      sync_block();
      uint32_t listed = shared.is_listed[threadIdx.x];
      const auto [before, total] = block_prefix_sum(int(__popc(listed)), shared.sums);
      shared.listed_before[threadIdx.x] = runs + before;
      for (int at = runs + before; listed && at < pitch; listed &= listed - 1, ++at)
        list[at] = (first_run + threadIdx.x * 32 + __ffs(listed) - 1) * kRunKeys;
      const int added = min(total, pitch - runs);
      if (p.lists.is_sparse) {
        for (int i = threadIdx.x; i < rows * added; i += kThreads)
          row(i / added).words[runs + i % added] = 0;
        sync_block();
        for_each_block(first_run, end_run, [&](const Row& mine, int run, uint32_t bits) {
          const int word = (run - first_run) / 32, bit = (run - first_run) % 32;
          const int at =
              shared.listed_before[word] + __popc(shared.is_listed[word] & ((1u << bit) - 1));
          if (at < pitch) atomicOr(mine.words + at, bits);
        });
      }
      runs += added;
      sync_block();
    }

    AL_DEVICE void mark_partial_runs() const {
      for (int at = threadIdx.x; at < runs; at += kThreads) {
        const int word = p.lists.is_sparse ? at : list[at] / kRunKeys;
        uint32_t all = ~0u;
        for (int i = 0; i < rows && !~all; ++i) all &= row(i).words[word];
        list[at] |= ~all != 0;
      }
    }

    // Of a work tile of this request.
    AL_DEVICE int64_t words(int tokens, int keys) const {
      return int64_t{1 + min(p.lists.query_rows, tokens) * p.lists.head_rows} * p.lists.pitch(keys);
    }

    // Finds the request's part of a flat mask and, since those have any size, room for the list.
    // Returns that, or -1.
    AL_DEVICE int64_t find_flat_part() {
      const Requests& all = p.requests;
      const int tile_rows = p.shape.work_tile_rows();
      int64_t start = 0;
      for (int index = lane_id(); index < item.request; index += kWaveSize) {
        const auto [first_token, tokens, keys] = Request::read(all, index);
        flat_start += round_up(int64_t{tokens} * keys, p.flat.is_packed ? 8 : 1);
        if (tokens >= all.fewest_tokens && tokens <= all.most_tokens)
          start += ceil_div(tokens * all.heads.divisor, tile_rows) * words(tokens, keys);
      }
      flat_start = wave_reduce(flat_start, Sum{}), start = wave_reduce(start, Sum{});
      const int64_t spare = p.flat.entries - flat_start - int64_t{item.tokens} * item.keys;
      const int64_t last_token = all.qo_indptr ? all.qo_indptr[all.batch] : all.batch;
      if (spare >= (p.flat.is_packed ? 8 : 1) && !p.flat.is_padded &&
          item.first_token + item.tokens == last_token)
        p.flat.too_long.report();
      if (spare < 0) return p.flat.too_short.report(), -1;
      return start + item.first_row / tile_rows * words(item.tokens, item.keys);
    }

    AL_DEVICE ListHeader make_list(const Request& request) {
      int64_t start = int64_t{blockIdx.x} * (p.capacity / gridDim.x);
      if (!p.table) {
        start = find_flat_part();
      } else if (item.tokens > p.table.queries ||
                 (!p.lists.is_sparse && item.keys > p.table.columns)) {
        p.table.too_small.report(), start = -1;
      }
      if (start < 0 || start + words(item.tokens, item.keys) > p.capacity) return {};
      const int tile_rows = p.shape.work_tile_rows();
      const int last_token =
          min(p.requests.heads.div(item.first_row + tile_rows - 1), item.tokens - 1);
      list = p.lists.words + start, pitch = p.lists.pitch(item.keys);
      first_query = p.lists.queries_each.div(p.requests.heads.div(item.first_row));
      rows = (p.lists.queries_each.div(last_token) + 1 - first_query) * p.lists.head_rows;
      const int alignment = p.is_invariant ? RunLists::kAlignment : kRunKeys;
      const auto [begin, end] =
          request.work_tile_keys(p.requests, item.request, item.first_row, tile_rows, alignment);
      const int end_run = round_up(end, alignment) / kRunKeys;
      for (int run = begin / kRunKeys; run < end_run; run += kWindowRuns)
        list_window(run, min(run + kWindowRuns, end_run));
      mark_partial_runs();
      return {item.request, runs, int(start)};
    }
  };

  static AL_DEVICE void run(const Params& p, Shared& shared) {
    const Requests& all = p.requests;
    const int slot = blockIdx.x / p.headers.sets;
    const auto first_slot = [&](int index) {
      return ListHeaders::first_slot(all, p.shape, index, Request::read(all, index).first_token);
    };
    const int index = first_where(1, all.batch, [&](int i) { return first_slot(i) > slot; }) - 1;
    const Request request = Request::as_scheduled(all, index);
    const int tile = slot - first_slot(index), tile_rows = p.shape.work_tile_rows();
    ListHeader header{};
    if (tile >= 0 && tile < ceil_div(request.tokens * all.heads.divisor, tile_rows)) {
      const WorkItem item{.first_row = tile * tile_rows,
                          .request = index,
                          .first_token = request.first_token,
                          .tokens = request.tokens,
                          .keys = request.keys,
                          .head_set = int(blockIdx.x % p.headers.sets)};
      header = WorkTile{p, shared, item}.make_list(request);
    }
    if (threadIdx.x == 0) p.headers.slots[blockIdx.x] = header;
  }
};

}  // namespace aiter_like
