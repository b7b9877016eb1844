#include "params/indexer.h"

#include "host/packed_pages.h"
#include "host/schedule.h"

namespace aiter_like {
namespace {

using enum DType;

// Returns the tokens and the heads.
std::array<Dim, 2> checked_queries(const TensorView& q, const TensorView& weights) {
  const auto [tokens, heads, _] = check(q).dims("tokens", "heads", "head_dim");
  check(q)
      .shape({tokens, heads, Dim("head_dim", kIndexerDim)})
      .dtype({kBF16, kF16, kE4M3, kE4M3Fnuz})
      .dense_rows(8)
      .require(heads > 0 && heads <= kIndexerMaxHeads, "have 1 to ", kIndexerMaxHeads,
               " heads, got ", heads.size);
  check(weights).shape({tokens, heads}).dtype({kF32, kBF16, kF16});
  return {tokens, heads};
}

// `bytes_are_fnuz` is the format of fp8 values that come as uint8.
DType checked_fp8_format(const TensorView& quantized, bool bytes_are_fnuz) {
  check(quantized).dtype({kE4M3, kE4M3Fnuz, kU8});
  return quantized.dtype != kU8 ? quantized.dtype : bytes_are_fnuz ? kE4M3Fnuz : kE4M3;
}

AL_OP(indexer_scores, const TensorView& q, const TensorView& weights, const TensorView& k_cache,
      const TensorView& page_table, const TensorView& kv_lens, const OptionalTensor& qo_indptr,
      int64_t max_kv_len, bool preshuffle, bool bytes_are_fnuz, const TensorView& out) {
  const auto [tokens, heads] = checked_queries(q, weights);
  const bool is_fp4 = IndexerCache::holds_mxfp4(k_cache, kIndexerDim);
  const DType format = is_fp4 ? kE2M1x2 : checked_fp8_format(k_cache, bytes_are_fnuz);
  IndexerCache cache = is_fp4 ? IndexerCache::mxfp4(k_cache, kIndexerDim, preshuffle)
                              : IndexerCache(k_cache, kIndexerDim, 1, preshuffle);
  cache.quantized.dtype = format;
  const Requests requests = checked_requests(call, kv_lens, qo_indptr, tokens, heads, true);
  check(page_table).shape({Dim("batch", requests.batch), any("max_pages")}).dtype(kIndexTypes);
  check(out).shape({tokens, Dim("max_kv_len", max_kv_len)}).dtype({kF32}).dense_rows().writable();
  const int page_size = call.count("page_size", cache.pages.page_size());
  launch(
      IndexerParams{
          .q = strided<2>(q),
          .weights = strided<2>(weights),
          .quantized = cache.quantized,
          .scales = cache.scales,
          .is_aligned = has_16_byte_rows(cache.quantized),
          .page_table = strided<2>(page_table),
          .page_size = FastDiv::by(page_size),
          .pages = call.bound(page_table, call.count("pages", k_cache.size(0)),
                              "holds a page past the cache; its keys were skipped"),
          .requests = requests,
          .most_keys =
              int(std::min(max_kv_len, k_cache.numel() ? page_table.size(1) * page_size : 0)),
          .overrun = call.fault(kv_lens,
                                "holds a length past max_kv_len or the request's pages in "
                                "page_table; the rest was skipped"),
          .out = strided<1>(out),
          .width = int(max_kv_len),
      },
      call.stream());
}

AL_OP(ragged_indexer_scores, const TensorView& q, const TensorView& weights, const TensorView& k,
      const TensorView& k_scale, const TensorView& key_begins, const TensorView& key_ends,
      bool bytes_are_fnuz, const TensorView& out) {
  const auto [tokens, heads] = checked_queries(q, weights);
  const auto [keys, _] = check(k).dims("keys", "head_dim");
  const Dim fp4_width("head_dim/2", kIndexerDim / 2);
  const bool is_fp4 = k.dtype == kE2M1x2 || (k.dtype == kU8 && k.size(1) == fp4_width);
  const DType format = is_fp4 ? kE2M1x2 : checked_fp8_format(k, bytes_are_fnuz);
  check(k).shape({keys, is_fp4 ? fp4_width : Dim("head_dim", kIndexerDim)}).dense_rows(4);
  check(k).require(keys <= kMaxKeys, "have at most 2^24 keys, got ", keys.size);
  if (is_fp4) {
    check(k_scale).shape({keys, Dim("head_dim/32", 4)}).dtype({kE8M0, kU8}).dense_rows(4);
  } else if (k_scale.rank == 2) {
    check(k_scale).dtype({kF32, kU8, kE4M3, kE4M3Fnuz});
    const int items = 4 / k_scale.item_bytes;
    check(k_scale).shape({keys, items}).dense_rows(items);
  } else {
    check(k_scale).shape({keys}).dtype({kF32});
  }
  check(key_begins).shape({tokens}).dtype(kIndexTypes);
  check(key_ends).shape({tokens}).dtype(kIndexTypes);
  check(out).shape({tokens, keys}).dtype({kF32}).dense_rows().writable();
  call.count("tokens * heads", tokens * heads);
  const QuantizedRows quantized{{k.data, {0, keys > 1 ? k.stride(0) : 0}, format}, false};
  launch(
      IndexerParams{
          .q = strided<2>(q),
          .weights = strided<2>(weights),
          .quantized = quantized,
          .scales = {k_scale.data, {0, k_scale.stride(0) * k_scale.item_bytes, 4}, kF32},
          .is_aligned = has_16_byte_rows(quantized),
          .page_size = FastDiv::by(keys),
          .pages = {1},
          .requests = {.tokens = int(tokens), .heads = FastDiv::by(heads)},
          .key_begins = indices(key_begins),
          .key_ends = indices(key_ends),
          .most_keys = int(keys),
          .overrun = call.fault(key_ends, "holds an end past the keys; the rest was skipped"),
          .bad_begin = call.fault(key_begins,
                                  "holds a begin that is negative or past its end; the token saw "
                                  "no key"),
          .out = strided<1>(out),
          .width = int(keys),
      },
      call.stream());
}

}  // namespace
}  // namespace aiter_like
