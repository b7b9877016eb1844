// What the GQA, MLA and sparse MLA kernels are all given.
#pragma once

#include "params/schedule.h"

namespace aiter_like {

// What a call asks for, or what a kernel is compiled for. A kernel serves a call only if it has all
// of the call's features (kernels/attention/common/kernel_table.h).
using Features = uint32_t;

enum : Features {
  // The tile. GQA has the first two, and MLA the others.
  kDecode = 1 << 0,
  kPrefill = 1 << 1,
  kM16 = 1 << 2,
  kM32 = 1 << 3,
  kM64 = 1 << 4,

  // The key source, if it is not a page table.
  kRagged = 1 << 5,
  kSlotList = 1 << 6,
  kShortRuns = 1 << 7,  // MLA's rows do not lie in runs of a multiple of 8, which TMA needs

  // The mask. Every kernel has the causal one.
  kWindow = 1 << 8,
  kCustomMask = 1 << 9,  // any other

  // The score modifier.
  kSoftCap = 1 << 10,
  kLargeSoftCap = 1 << 11,  // above kModestSoftCap
  kBias = 1 << 12,          // ALiBi's, or the caller's own

  // The element format of the cache.
  k16BitRows = 1 << 13,
  kE4M3Rows = 1 << 14,
  kE4M3FnuzRows = 1 << 15,
  kUnrotatedRows = 1 << 16,  // RoPE is applied as they are read
  kFp8Queries = 1 << 17,     // in the format of the cache
  kE5M2Rows = 1 << 18,       // with kE4M3FnuzRows if it has no negative zero
  kNarrowHeads = 1 << 19,    // than the module's

  // Bits 22 and 23 are MLA's own (params/mla.h).

  // A row's bits follow from its own query and keys alone (kernels/attention/common/segments.h).
  kInvariant = 1 << 24,

  // GQA's caches with scales of their own.
  kNvfp4Rows = 1 << 25,  // e2m1, with an e4m3 scale for each 16
  kRowScales = 1
      << 26,  // beside an fp8 format: an fp32 scale for each row, aligned only to 4 bytes

  kAnySoftCap = kSoftCap | kLargeSoftCap,
  kAnyFp8 = kE4M3Rows | kE4M3FnuzRows,
  kAnyFormat = k16BitRows | kAnyFp8,
};

constexpr Features format_feature(DType dtype) {
  if (dtype == DType::kE5M2) return kE5M2Rows;
  if (dtype == DType::kE5M2Fnuz) return kE5M2Rows | kE4M3FnuzRows;
  return dtype == DType::kE4M3 ? kE4M3Rows : dtype == DType::kE4M3Fnuz ? kE4M3FnuzRows : k16BitRows;
}

// tanh from an exponential cancels near 0, which matters only under a cap above this.
constexpr float kModestSoftCap = 100;

// Where each request's keys are. Ragged keys have a page each, and a table that is never read: a
// key's row is the offset of its one-byte entry.
struct PageTable {
  Strided<2> table;  // [batch, entries]; if flat, the first stride is zero
  Indices indptr;    // [batch + 1], unless the table has a row for each request
  bool is_ragged;
  int entries;
  FastDiv page_size;
  Bound pages;
  Fault overrun;  // a request has more keys than its pages hold
};

struct AttentionCore {
  Features features;
  FastDiv group;  // query heads to a KV head
  PageTable page_table;
  Requests requests;
  Schedule schedule;
  AttentionOutput output;
  float soft_cap;
  bool is_invariant;
};

}  // namespace aiter_like
