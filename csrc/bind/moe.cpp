// Python (ops/moe/endpoint.py) places the areas of a workspace and keeps calls in order. This file
// checks the tensors, and that every area lies inside its memory.
#include "params/moe.h"

#include <algorithm>

#include "host/call.h"

namespace aiter_like {
namespace {

using enum DType;
using Tensors = std::vector<TensorView>;
using OptionalInt = std::optional<int64_t>;

// ops/moe/endpoint.py has the same two.
constexpr int64_t kAreaAlignment = 128, kSignalPadBytes = 2048;
static_assert(sizeof(SignalPad) <= kSignalPadBytes && offsetof(SignalPad, headers) == 0);

constexpr int64_t kMaxRowBytes = 1 << 24;
constexpr int kCombineChunk = 8;

int64_t row_bytes(const TensorView& tensor) { return tensor.size(-1) * tensor.item_bytes; }

// Kernels count segments of rows, each of 128 bytes or more, in 32 bits.
void check_segment_count(const Call& call, const Payloads& payloads, int64_t rows) {
  int64_t segments = 0;
  for (int i = 0; i < payloads.count; ++i) segments += ceil_div(payloads.item[i].row_bytes, 128);
  call.count("a rank's payload bytes / 128", segments * rows);
}

// `rows` is [source rank, row, width].
void append(Payloads& payloads, const TensorView& rows) {
  const int64_t bytes = row_bytes(rows);
  check(rows).dense_rows().require(bytes <= kMaxRowBytes, "have rows of at most ", kMaxRowBytes,
                                   " bytes, got ", bytes);
  const Strided<2> from = strided<2>(rows);
  const int64_t starts =
      reinterpret_cast<intptr_t>(from.data) | from.byte_stride[0] | from.byte_stride[1] | bytes;
  payloads.item[payloads.count++] = {from, int(bytes), starts % 16 == 0 ? 16 : starts % 4 ? 1 : 4};
}

// The payloads' areas follow each other, each of `rows` rows. Returns where the last one ends.
int64_t place_areas(const Payloads& payloads, int64_t start, int64_t rows, int64_t* offsets) {
  for (int i = 0; i < payloads.count; ++i) {
    offsets[i] = start;
    start += round_up(rows * payloads.item[i].row_bytes, kAreaAlignment);
  }
  return start;
}

uint32_t hashed(uint32_t hash, int64_t value) {
  return (hash * 0xD6E8FEB86659FD93 + value) * 0x9E3779B97F4A7C15 >> 32;
}

void check_rank(const Call& call, int64_t rank, int64_t count) {
  call.require(count <= kMaxRanks && rank >= 0 && rank < count, "ep_rank must be one of at most ",
               kMaxRanks, " ranks, got ", rank, " of ", count);
}

Ranks peer_ranks(const Call& call, const Tensors& workspace, int64_t rank, int64_t on_this_gpu) {
  check_rank(call, rank, workspace.size());
  Ranks ranks{{}, int(workspace.size()), int(rank), int(std::max<int64_t>(on_this_gpu, 1))};
  for (int r = 0; r < ranks.count; ++r) {
    check(workspace[r]).dtype({kU8}).shape_of(workspace[0]).at_least(0, kSignalPadBytes);
    check(workspace[r]).shape({any("bytes")}).dense_rows(16);
    ranks.memory[r] = workspace[r].data;
  }
  return ranks;
}

// Each rank's memory is a slice of a local buffer.
Ranks local_ranks(const Call& call, const TensorView& buffer, int64_t rank) {
  check(buffer).contiguous().dense_rows(16 / buffer.item_bytes);
  check_rank(call, rank, buffer.size(0));
  Ranks ranks{{}, int(buffer.size(0)), int(rank), 1};
  for (int r = 0; r < ranks.count; ++r) ranks.memory[r] = strided<1>(buffer).at(r);
  return ranks;
}

PeerBarrier barrier(const Call& call, const TensorView& workspace, double timeout,
                    uint32_t signature) {
  return {uint64_t(std::clamp(timeout * 1e9, 1., 1e18)), signature,
          call.fault(workspace, "timed out waiting for rank {}, and is unusable on every rank",
                     FaultSite::kTimeoutError),
          call.fault(workspace,
                     "is unusable on every rank: rank {} and another differ in their call, "
                     "runtime_max_tokens_per_rank, payloads, num_experts or workspace size")};
}

// A kernel launched early would hold compute units that other ranks on this GPU need.
Stream stream_for(const Call& call, const Ranks& ranks) {
  return call.stream(ranks.on_this_gpu == 1);
}

Strided<1> headers_in(char* signal_pad) { return {signal_pad, {sizeof(DispatchHeader)}, kI32}; }

Fault bad_expert(const Call& call, const TensorView& experts) {
  return call.fault(experts, "holds an id past the last expert");
}

int fan_out(const TensorView& routes, int64_t tokens, int64_t top_k, const Ranks& ranks) {
  const int count = int(std::min<int64_t>(top_k, ranks.count));
  check(routes).dtype({kI32}).shape({any("tokens"), any("targets")}).dense_rows();
  check(routes).at_least(0, tokens).at_least(1, count);
  return count;
}

// All but where the rows go.
DispatchParams dispatch_params(const Call& call, const TensorView& experts, const Tensors& payloads,
                               const TensorView& routes, const Ranks& ranks, int64_t rows,
                               int64_t num_experts) {
  const auto [tokens, top_k] = check(experts).dtype(kIndexTypes).dims("tokens", "top_k");
  check(experts)
      .require(top_k > 0 && top_k <= kMaxExpertsPerToken, "have 1 to ", kMaxExpertsPerToken,
               " experts for each token, got ", top_k.size)
      .require(tokens <= rows, "have at most runtime_max_tokens_per_rank=", rows, " tokens, got ",
               tokens.size);
  call.require(!payloads.empty() && payloads.size() <= kMaxPayloads,
               "input_payloads must hold 1 to ", kMaxPayloads, " tensors, got ",
               int(payloads.size()));
  call.require(num_experts > 0, "num_experts must be at least 1, got ", num_experts);
  const int each = call.count("num_experts", num_experts) / ranks.count;
  DispatchParams p{
      .ranks = ranks,
      .experts = strided<2>(experts),
      .placement = {{num_experts, bad_expert(call, experts)},
                    FastDiv::by(each + 1),
                    FastDiv::by(each),
                    int(num_experts % ranks.count)},
      .routes = strided<1>(routes),
      .tokens = int(tokens),
      .top_k = int(top_k),
      .fan_out = fan_out(routes, tokens, top_k, ranks),
  };
  for (const TensorView& payload : payloads) {
    check(payload).shape({tokens, any("width")}).dense_rows();
    append(p.payloads, payload.unsqueeze(0));
  }
  check_segment_count(call, p.payloads, rows);
  return p;
}

void check_invalid_id(const Call& call, const TensorView& ids, int64_t id) {
  call.require(ids.dtype == kI64 || id == int32_t(id),
               "the invalid expert id must fit in int32, got ", id);
}

void check_id_payload(const Call& call, const Tensors& payloads, OptionalInt index,
                      OptionalInt invalid_id) {
  if (!invalid_id) return;
  call.require(index && *index >= 0 && *index < std::ssize(payloads),
               "with invalid_token_expert_id, expert_id_payload_index must name one of the ",
               int(payloads.size()), " payloads, got ", index ? to_text(*index) : "None");
  const TensorView& ids = payloads[*index];
  call.require(ids.dtype == kI32 || ids.dtype == kI64,
               "expert_id_payload_index must name a payload of int32 or int64, got ", ids.dtype);
  check_invalid_id(call, ids, *invalid_id);
}

// Rows like `payload`'s as they arrive: [ranks, rows, width], with a source every `rank_bytes`.
TensorView arrived(const TensorView& payload, char* data, int64_t ranks, int64_t rows,
                   int64_t rank_bytes) {
  TensorView view = payload.unsqueeze(0);
  view.data = data;
  view.shape[0] = ranks, view.shape[1] = rows;
  view.strides[0] = rank_bytes / view.item_bytes;
  view.strides[1] = view.shape[2], view.strides[2] = 1;
  return view;
}

void sanitize(const Call& call, const TensorView& ids, Strided<1> headers, int64_t invalid_id,
              const Stream& stream) {
  launch(SanitizeParams{strided<3>(ids), headers, invalid_id, FastDiv::by(ids.size(2)),
                        int(ids.size(0)), call.count("ids per rank", ids.size(1) * ids.size(2))},
         stream);
}

CopyRowsParams copy_params(const Tensors& from, const Tensors& to, Strided<1> headers) {
  CopyRowsParams p{.headers = headers, .ranks = int(from[0].size(0)), .rows = int(from[0].size(1))};
  for (size_t i = 0; i < from.size(); ++i) {
    check(to.at(i)).shape_of(from[i]).dtype_of(from[i]).contiguous();
    append(p.payloads, from[i]);
    p.to[i] = to[i].data;
  }
  return p;
}

void check_combine_payload(const Call& call, const TensorView& payload, int64_t ranks, int64_t rows,
                           const TensorView& out) {
  check(payload)
      .shape({Dim("ep_size", ranks), Dim("runtime_max_tokens_per_rank", rows), any("hidden")})
      .dtype(k16Bit)
      .dense_rows()
      .require(payload.size(2) > 0 && payload.size(2) % kCombineChunk == 0,
               "have a width that is a multiple of ", kCombineChunk, ", got ", payload.size(2));
  Payloads one{};
  append(one, payload);
  check_segment_count(call, one, rows);
  check(out)
      .shape({any("tokens"), Dim("hidden", payload.size(2))})
      .dtype_of(payload)
      .dense_rows(kCombineChunk)
      .writable();
}

CombineParams combine_params(const TensorView& routes, const TensorView& out, const Ranks& ranks,
                             int64_t rows, int64_t top_k) {
  return {
      .ranks = ranks,
      .routes = strided<1>(routes),
      .out = strided<1>(out),
      .tokens = int(out.size(0)),
      .hidden = int(out.size(1)),
      .rows = int(rows),
      .fan_out = fan_out(routes, out.size(0), top_k, ranks),
  };
}

// ---- Through peer memory. `workspace` lists every rank's.

// With `copies`, the rows that arrive are also copied out of the workspace.
void moe_a2a_dispatch(const Call& call, const TensorView& experts, const Tensors& payloads,
                      const Tensors& workspace, const TensorView& routes, const Tensors& copies,
                      int64_t rows, int64_t rank, int64_t num_experts, int64_t start,
                      OptionalInt invalid_id, OptionalInt id_payload, int64_t ranks_on_this_gpu,
                      double timeout) {
  const Ranks ranks = peer_ranks(call, workspace, rank, ranks_on_this_gpu);
  DispatchParams p = dispatch_params(call, experts, payloads, routes, ranks, rows, num_experts);
  check_id_payload(call, payloads, id_payload, invalid_id);
  const int64_t end = place_areas(p.payloads, start, ranks.count * rows, p.offsets);
  check(workspace[0]).at_least(0, end);
  call.require(start >= kSignalPadBytes && start % kAreaAlignment == 0, "bad start ", start);
  p.start = start;
  p.header_offset = rank * sizeof(DispatchHeader);

  char* const own = ranks.memory[rank];
  uint32_t signature = hashed(hashed(hashed(1, rows), num_experts), start);
  Tensors received;
  for (int i = 0; i < p.payloads.count; ++i) {
    const int64_t rank_bytes = rows * row_bytes(payloads[i]);
    received.push_back(arrived(payloads[i], own + p.offsets[i], ranks.count, rows, rank_bytes));
    p.offsets[i] += rank * rank_bytes;
    signature = hashed(hashed(signature, rank_bytes), int(payloads[i].dtype));
  }
  p.barrier = barrier(call, workspace[0], timeout, signature);

  const Stream stream = stream_for(call, ranks);
  launch(p, stream);
  if (!copies.empty()) launch(copy_params(received, copies, headers_in(own)), stream);
  if (!invalid_id) return;
  sanitize(call, (copies.empty() ? received : copies)[*id_payload], headers_in(own), *invalid_id,
           stream);
}
AL_EXPORT(moe_a2a_dispatch);

// Peers read the payload from right after the signal pad, where it is copied unless it lies there.
void moe_a2a_combine(const Call& call, const TensorView& payload, const Tensors& workspace,
                     const TensorView& routes, const TensorView& out, int64_t rows, int64_t rank,
                     int64_t top_k, bool payload_in_workspace, int64_t ranks_on_this_gpu,
                     double timeout) {
  const Ranks ranks = peer_ranks(call, workspace, rank, ranks_on_this_gpu);
  check_combine_payload(call, payload, ranks.count, rows, out);
  CombineParams p = combine_params(routes, out, ranks, rows, top_k);
  const int64_t rank_bytes = rows * row_bytes(payload);
  p.offset = kSignalPadBytes + rank * rank_bytes;
  p.end = kSignalPadBytes + ranks.count * rank_bytes;
  check(workspace[0]).at_least(0, p.end);
  const uint32_t signature = hashed(hashed(hashed(2, rows), p.hidden), int(payload.dtype));
  p.barrier = barrier(call, workspace[0], timeout, signature);

  char* const own = ranks.memory[rank];
  Stream stream = stream_for(call, ranks);
  if (payload_in_workspace || (payload.data >= own && payload.data < own + p.end)) {
    check(payload).contiguous().require(
        payload.data == own + kSignalPadBytes,
        "start at the combine payload's place in this rank's workspace, if it is in that area or "
        "payload_in_workspace is set");
  } else {
    const TensorView area = arrived(out, own + kSignalPadBytes, ranks.count, rows, rank_bytes);
    launch(copy_params({payload}, {area}, headers_in(own)), stream);
    // Combining may start early: by then all of the copy is resident, and it waits for nobody.
    stream.overlap_launch = true;
  }
  launch(p, stream);
}
AL_EXPORT(moe_a2a_combine);

// `routes` is not read. It gives a traced graph the order of the calls.
void moe_a2a_sanitize_expert_ids(const Call& call, const TensorView& expert_ids,
                                 const Tensors& workspace, const TensorView& routes, int64_t rows,
                                 int64_t rank, int64_t invalid_id, int64_t ranks_on_this_gpu) {
  const Ranks ranks = peer_ranks(call, workspace, rank, ranks_on_this_gpu);
  check(expert_ids)
      .shape({Dim("ep_size", ranks.count), Dim("runtime_max_tokens_per_rank", rows), any("top_k")})
      .dtype(kIndexTypes)
      .writable();
  check_invalid_id(call, expert_ids, invalid_id);
  sanitize(call, expert_ids, headers_in(ranks.memory[rank]), invalid_id, stream_for(call, ranks));
}
AL_EXPORT(moe_a2a_sanitize_expert_ids);

// ---- Around a collective. `messages` is [ranks, bytes]: a header, then the payloads' areas.

// Also checks what `moe_a2a_unpack` will be given, so that nothing is refused once it is sent.
void moe_a2a_pack(const Call& call, const TensorView& experts, const Tensors& payloads,
                  const TensorView& messages, const TensorView& routes, int64_t rows, int64_t rank,
                  int64_t num_experts, OptionalInt invalid_id, OptionalInt id_payload) {
  const Ranks ranks = local_ranks(call, messages, rank);
  DispatchParams p = dispatch_params(call, experts, payloads, routes, ranks, rows, num_experts);
  check_id_payload(call, payloads, id_payload, invalid_id);
  const int64_t bytes = place_areas(p.payloads, kAreaAlignment, rows, p.offsets);
  check(messages).dtype({kU8}).shape({ranks.count, bytes});
  launch(p, call.stream());
}
AL_EXPORT(moe_a2a_pack);

// A bad expert id is reported here rather than by the packing, so that it cannot cut a dispatch
// short.
void moe_a2a_unpack(const Call& call, const TensorView& experts, const Tensors& payloads,
                    const TensorView& messages, const Tensors& received, int64_t rows, int64_t rank,
                    OptionalInt invalid_id, OptionalInt id_payload) {
  const Ranks ranks = local_ranks(call, messages, rank);
  Tensors packed;
  int64_t offset = kAreaAlignment;
  for (const TensorView& payload : payloads) {
    packed.push_back(arrived(payload, messages.data + offset, ranks.count, rows, messages.size(1)));
    offset += round_up(rows * row_bytes(payload), kAreaAlignment);
  }
  check(messages).dtype({kU8}).shape({ranks.count, offset});
  CopyRowsParams p = copy_params(packed, received, strided<1>(messages));
  p.bad_expert = bad_expert(call, experts);
  p.self = ranks.self;
  launch(p, call.stream());
  if (invalid_id) sanitize(call, received[*id_payload], p.headers, *invalid_id, call.stream());
}
AL_EXPORT(moe_a2a_unpack);

// Refuses what `moe_a2a_reduce` would, before anything is sent. `routes` gives the device.
void moe_a2a_check_combine(const Call& call, const TensorView& payload, const TensorView& routes,
                           const TensorView& out, int64_t ranks, int64_t rows) {
  check_combine_payload(call, payload, ranks, rows, out);
}
AL_EXPORT(moe_a2a_check_combine);

// `returned` is [ranks, rows, hidden]: what each rank computed for this one.
void moe_a2a_reduce(const Call& call, const TensorView& returned, const TensorView& routes,
                    const TensorView& out, int64_t top_k) {
  const auto [ranks, rows, hidden] = check(returned).dims("ep_size", "rows", "hidden");
  check_combine_payload(call, returned, ranks, rows, out);
  launch(combine_params(routes, out, local_ranks(call, returned, 0), rows, top_k), call.stream());
}
AL_EXPORT(moe_a2a_reduce);

}  // namespace
}  // namespace aiter_like
