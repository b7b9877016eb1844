#include "params/indexer.h"

#include "host/packed_pages.h"
#include "host/schedule.h"

namespace aiter_like {
namespace {

using enum DType;

// `bytes_are_fnuz` is the flavour of the codes in a uint8 cache.
AL_OP(indexer_scores, const TensorView& q, const TensorView& weights, const TensorView& k_cache,
      const TensorView& page_table, const TensorView& kv_lens, const OptionalTensor& qo_indptr,
      int64_t max_kv_len, bool preshuffle, bool bytes_are_fnuz, const TensorView& out) {
  const auto [tokens, heads, _] = check(q).dims("tokens", "heads", "head_dim");
  check(q)
      .shape({tokens, heads, Dim("head_dim", kIndexerDim)})
      .dtype({kBF16, kF16, kE4M3, kE4M3Fnuz})
      .dense_rows(8)
      .require(heads > 0 && heads <= kIndexerMaxHeads, "have 1 to ", kIndexerMaxHeads,
               " heads, got ", heads.size);
  check(weights).shape({tokens, heads}).dtype({kF32, kBF16, kF16});
  check(k_cache).dtype({kE4M3, kE4M3Fnuz, kU8});
  IndexerCache cache(k_cache, kIndexerDim, 1, preshuffle);
  if (k_cache.dtype == kU8) cache.codes.dtype = bytes_are_fnuz ? kE4M3Fnuz : kE4M3;
  const Requests requests = checked_requests(call, kv_lens, qo_indptr, tokens, heads, true);
  check(page_table).shape({Dim("batch", requests.batch), any("max_pages")}).dtype(kIndexTypes);
  check(out).shape({tokens, Dim("max_kv_len", max_kv_len)}).dtype({kF32}).dense_rows().writable();
  const int page_size = call.count("page_size", cache.pages.page_size());
  launch(
      IndexerParams{
          .q = strided<2>(q),
          .weights = strided<2>(weights),
          .codes = cache.codes,
          .scales = cache.scales,
          .is_aligned = has_16_byte_rows(cache.codes),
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

}  // namespace
}  // namespace aiter_like
