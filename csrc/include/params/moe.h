#pragma once

#include "params/common.h"

namespace aiter_like {

constexpr int kMaxRanks = 64, kMaxExpertsPerToken = 32, kMaxPayloads = 8;

// A route is `rank << kRouteRowBits | row`: one place that a token was sent to.
constexpr int kRouteRowBits = 24, kNoRoute = -1;

// What a dispatch tells each target besides the rows themselves.
struct DispatchHeader {
  int rows;
  int saw_bad_expert;
};

// The start of each rank's workspace. All zero is its first state.
struct SignalPad {
  // Written by the peers, and indexed by the writer.
  DispatchHeader headers[kMaxRanks];
  uint64_t flags[2][kMaxRanks];
  uint64_t failure, rest_of_cache_line[15];
  // The owner's.
  int64_t combine_end;      // of the bytes that peers read in the last combine
  uint32_t epoch;           // barriers so far
  uint32_t blocks_arrived;  // blocks of the running kernel that have read all of these
};

struct Ranks {
  char* memory[kMaxRanks];  // where each rank's rows go or come from
  int count, self;
  int on_this_gpu;  // ranks whose kernels must be resident side by side
};

// How ranks wait for each other, when `Ranks::memory` lists their workspaces.
struct PeerBarrier {
  uint64_t timeout_ns;  // 0: the memory is a local buffer, and nobody waits
  uint32_t signature;   // a hash of what all ranks must agree on
  Fault late, mismatch;

  AL_HOST_DEVICE explicit operator bool() const { return timeout_ns != 0; }
};

struct Payload {
  Strided<2> from;  // [source rank, row]
  int row_bytes;
  int access_bytes;  // 16, 4 or 1
};

struct Payloads {
  Payload item[kMaxPayloads];
  int count;
};

// The first `larger_ranks` ranks hold one expert more than the others.
struct ExpertPlacement {
  Bound experts;
  FastDiv larger, smaller;
  int larger_ranks;
};

struct DispatchParams {
  Ranks ranks;
  PeerBarrier barrier;
  Strided<2> experts;  // [tokens, top_k]
  ExpertPlacement placement;
  Payloads payloads;
  int64_t offsets[kMaxPayloads];  // in a target's memory: of this rank's first row,
  int64_t header_offset;          // of its header,
  int64_t start;                  // and of the first row of any rank
  Strided<1> routes;              // [tokens, fan_out], by rising rank
  int tokens, top_k, fan_out;
};

struct CopyRowsParams {
  Payloads payloads;
  char* to[kMaxPayloads];  // [ranks, rows, row_bytes]
  Strided<1> headers;      // [ranks]
  Fault bad_expert;        // if it is set, reported for the header of `self`
  int ranks, self, rows;
};

struct SanitizeParams {
  Strided<3> expert_ids;  // [ranks, rows, width]
  Strided<1> headers;     // [ranks]
  int64_t invalid_id;
  FastDiv width;
  int ranks, ids_per_rank;
};

struct CombineParams {
  Ranks ranks;
  PeerBarrier barrier;
  int64_t offset;     // in a rank's memory: of the first row that it holds for this rank,
  int64_t end;        // and of the end of the rows for all ranks
  Strided<1> routes;  // [tokens, fan_out]
  Strided<1> out;     // [tokens, hidden]
  int tokens, hidden, rows, fan_out;
};

void launch(const DispatchParams& params, const Stream& stream);
void launch(const CopyRowsParams& params, const Stream& stream);
void launch(const SanitizeParams& params, const Stream& stream);
void launch(const CombineParams& params, const Stream& stream);

}  // namespace aiter_like
