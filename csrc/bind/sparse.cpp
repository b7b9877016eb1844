#include "params/sparse.h"

#include "host/mla.h"

namespace aiter_like {
namespace {

SlotList checked_slot_list(const Call& call, const TensorView& slots, const OptionalTensor& lens,
                           const TensorView& cache, Dim tokens) {
  check(slots).shape({tokens, any("entries")}).dtype(kIndexTypes);
  check(slots).require(slots.size(1) <= kMaxKeys / 4, "have at most ", kMaxKeys / 4,
                       " entries for a token, got ", slots.size(1));
  if (lens) check(*lens).shape({tokens}).dtype(kIndexTypes);
  return {
      .slots = strided<2>(slots),
      .lens = indices(lens),
      .entries = int(slots.size(1)),
      .page_size = FastDiv::by(cache.size(1)),
      .capacity = call.bound(slots, call.count("pages * page_size", cache.size(0) * cache.size(1)),
                             "holds a slot past the cache; that key was skipped"),
      .bad_length = lens ? call.fault(*lens, "holds a length outside its list of slots") : Fault{},
  };
}

AL_OP(sparse_mla_attention, const TensorView& q_nope, const OptionalTensor& q_pe,
      const TensorView& ckv_cache, const OptionalTensor& kpe_cache, const TensorView& slots,
      const OptionalTensor& slot_lens, const OptionalTensor& ckv_scale,
      const OptionalTensor& kpe_scale, const OptionalTensor& extra_ckv_cache,
      const OptionalTensor& extra_kpe_cache, const OptionalTensor& extra_slots,
      const OptionalTensor& extra_slot_lens, const OptionalTensor& extra_ckv_scale,
      const OptionalTensor& extra_kpe_scale, const OptionalTensor& q_scale,
      const OptionalTensor& sinks, double sm_scale, double logits_soft_cap, bool value_includes_pe,
      double empty_lse, bool batch_invariant, bool skips_bad_slots, const OptionalTensor& plan,
      const TensorView& out, const OptionalTensor& lse, const OptionalTensor& max_logits) {
  const QueryDims q = checked_query_dims(call, q_nope, q_pe, out, sm_scale, value_includes_pe);
  const SourceTensors queries{q_nope, q_pe, q_scale, q_scale, "q_scale", "q_scale"};
  const SourceTensors cache{ckv_cache, kpe_cache, ckv_scale, kpe_scale, "ckv_scale", "kpe_scale"};
  const DType dtype = operand_dtype({queries, cache}, out);
  const auto checked_cache = [&](const SourceTensors& tensors) {
    return checked_source(tensors, any("pages"), any("page_size"), q.latent, q.rope, dtype);
  };
  SparseMLAParams p{};
  p.group = FastDiv::by(q.heads), p.dtype = dtype, p.sm_scale = sm_scale;
  p.sources[p.kQueries] = checked_source(queries, q.tokens, q.heads, q.latent, q.rope, dtype);
  p.sources[p.kCache] = checked_cache(cache);
  p.lists[0] = checked_slot_list(call, slots, slot_lens, ckv_cache, q.tokens);
  p.soft_cap = checked_soft_cap(call, logits_soft_cap);
  p.skips_bad_slots = skips_bad_slots;
  p.max_logits = strided<2>(max_logits);
  if (extra_ckv_cache) {
    const SourceTensors extra{*extra_ckv_cache, extra_kpe_cache,   extra_ckv_scale,
                              extra_kpe_scale,  "extra_ckv_scale", "extra_kpe_scale"};
    p.sources[p.kExtraCache] = checked_cache(extra);
    p.lists[1] =
        checked_slot_list(call, extra_slots.value(), extra_slot_lens, *extra_ckv_cache, q.tokens);
    p.extra_begin = round_up(p.lists[0].entries, kMLAMostTileKeys);
  }

  // The schedule follows the last list's lengths.
  const SlotList& last = p.lists[extra_ckv_cache.has_value()];
  call.count("tokens * heads", q.tokens * q.heads);
  p.requests = {.kv_lens = last.lens,
                .batch = int(q.tokens),
                .tokens = int(q.tokens),
                .fixed_keys = p.extra_begin + (last.lens ? 0 : last.entries),
                .heads = p.group,
                .bad_length = last.bad_length};
  ScheduleShape shape = mla_shape(call, p.requests, mla_tile(q.heads));
  if (extra_ckv_cache) shape.tile_keys = kMLAMostTileKeys;  // no tile may span both caches
  // An invariant plan cuts by length, but a list's padding, which counts here, may follow the
  // batch.
  const OptionalTensor& usable_plan = batch_invariant ? OptionalTensor{} : plan;
  AttentionOutput output = checked_output(out, lse, sinks, q.tokens, q.heads, q.value);
  output.empty_lse = empty_lse;
  const Launches launches = Launches::of(call, usable_plan, output, [&](BumpAllocator& memory) {
    return Plans{{allocate_plan(memory, p.requests, shape, batch_invariant)}};
  });
  const PlanParams& planning = launches.plans.each[0];
  p.schedule = planning.schedule, p.output = launches.outputs[0];
  p.features = mla_features(p) | kSlotList;
  defer_single_scales(p, extra_ckv_cache.has_value());
  const ScaleTensors scales =
      single_scales(call, {&q_scale, &ckv_scale, &kpe_scale, &extra_ckv_scale, &extra_kpe_scale});
  if (out.numel() > 0) plan_attend_and_merge(call, planning, usable_plan, p, scales);
}

}  // namespace
}  // namespace aiter_like
