#pragma once

#include "params/common.h"

namespace aiter_like {

constexpr int kChunkTokens = 32;
constexpr int kMaxKeyDim = 128;
constexpr int kStateRows = 64;  // of a tile, which one block scans
constexpr int kKeyTiles = kMaxKeyDim / kStateRows;
constexpr int64_t kMaxTokenStride = 1 << 26;  // bytes. Offsets within a chunk are 32-bit
constexpr int kMaxConvWidth = 4;
constexpr int kMaxGatedNormWidth = 256;

// The requests of one call, and their slots in a pool of states.
struct StateBatch {
  Indices qo_indptr;     // if absent, each request is one token
  Strided<2> slots;      // [batch, columns]
  Strided<1> has_state;  // optional
  Indices num_accepted;  // optional. Positive for a request of draft tokens
  Strided<2> checkpoint_offsets, checkpoint_slots;  // [batch, checkpoints]
  int batch, tokens, columns, checkpoints;
  Bound slot_bound, checkpoint_bound;
  Fault bad_indptr, bad_drafts, bad_offset;
};

// A request that is worked on in chunks, and one segment of it. Usually that is all of it.
struct Prompt {
  int request, first_token, tokens, first_chunk, slot, has_state;
  int begin, end;  // in chunks
  int next;        // which of the later segments follows, or -1
};

struct TokenRange {
  int first, count;
};

// The prompts of a batch and their chunks, as the device lists them in scratch memory.
struct ChunkPlan {
  struct Counts {
    int prompts, chunks, later_segments;
    int taken;  // by the blocks that share the prompts out
    int is_fused;
  };

  Counts* counts;
  Prompt* prompts;  // their first segments, and then all the later ones
  TokenRange* chunks;
  int max_prompts, max_chunks, max_later_segments;
};

// What the first pass over a chunk leaves for the second, for each value head.
constexpr int saved_chunk_bytes(bool per_channel) { return per_channel ? 29440 : 4384; }

struct DeltaRuleParams {
  StateBatch requests;
  Strided<2> q, k;         // [tokens, heads, key_dim]
  Strided<2> v, out;       // [tokens, value_heads, value_dim]
  Strided<2> g, beta;      // [tokens, value_heads], and for g perhaps key_dim
  Strided<1> a_log, bias;  // [value_heads], and for the bias perhaps key_dim
  Strided<3> state;        // [slots, value_heads, value_dim, key_dim]
  FastDiv value_heads, group;
  int key_dim, value_dim;
  float scale;
  float lower_bound;  // of the gate, if negative
  bool per_channel, normalize_qk, sigmoid_beta;
  bool has_a_log, has_bias;  // if not, these point at `g`, so that a load needs no branch
  int most_recurrent;  // tokens of a request that goes token by token. Longer ones are prompts
  ChunkPlan plan;
  char* saved;  // [plan.max_chunks, value_heads, saved_chunk_bytes]
  // [plan.max_later_segments, value_heads, value_tiles() + kKeyTiles, kStateRows, kMaxKeyDim]
  float* segment_starts;

  AL_HOST_DEVICE int value_tiles() const { return (value_dim + kStateRows - 1) / kStateRows; }

  AL_HOST_DEVICE float* segment_start(int segment, int head, int row) const {
    const int rows = (value_tiles() + kKeyTiles) * kStateRows;
    return segment_starts + ((segment * value_heads.divisor + head) * rows + row) * kMaxKeyDim;
  }
};

struct ConvParams {
  StateBatch requests;
  Strided<1> x, out;        // [tokens, channels]
  Strided<1> weight, bias;  // [channels, width] and [channels], dense
  Strided<3> state;         // [slots, channels, columns]
  int channels, width;
  bool has_silu;
  bool is_decode;           // a request's block takes all of its tokens
  bool is_state_by_column;  // a column's channels are dense and aligned
};

struct GatedNormParams {
  Strided<2> x, gate, out;  // [tokens, heads, width]
  Strided<1> weight;
  FastDiv heads;
  int rows, width;
  float eps;
  bool is_silu;
};

template <class X>
void launch_delta_rule(const DeltaRuleParams& params, const Stream& stream);
void launch(const ConvParams& params, const Stream& stream);
void launch(const GatedNormParams& params, const Stream& stream);

}  // namespace aiter_like
