// Brings an item's tiles to LDS for CdnaPrefillPingPong. A block's first four waves bring the keys
// and its last four the values, through registers, so that a tile is in flight for a whole turn.
//
// Finding a key takes more instructions than copying it. So each thread finds one key of a batch of
// tiles, and leaves its address in LDS. A key that does not exist has the address of a row of
// zeros.
#pragma once

#include "copies.h"
#include "kernels/attention/common/fp8_scores.h"
#include "mfma32x32.h"
#include "params/attention.h"

namespace aiter_like {

template <class Policy, class Key, class Value>
class CdnaProducer {
 public:
  AL_USE_POLICY(Policy);
  static constexpr int kKeyDim = AL_KEY_DIM, kValueDim = AL_VALUE_DIM;
  static constexpr int kHalfWaves = 4, kHalfThreads = kHalfWaves * kWaveSize;
  // Of 32 keys, in a tile: as LDS allows on gfx942, and registers on gfx950.
  static constexpr int kGroups = kKeyDim > (AL_ARCH == 942    ? 64
                                            : Mask::kIsCustom ? 128
                                                              : 192)
                                     ? 1
                                     : 2;
  static constexpr int kKeys = kGroups * Mfma32x32::kSide,
                       kValueTiles = kValueDim / Mfma32x32::kSide;

  struct Stage {
    KeyTiles<Key, kKeyDim> keys[kGroups];
    ValueTile<Value> values[kGroups][kValueTiles];
  };

  // Two batches, for one half of the block.
  struct AddressRing {
    static constexpr int kEntries = 2 * kHalfThreads;
    alignas(16) const char* addresses[kEntries];
    uint32_t valid[kEntries / Mfma32x32::kSide];
    uint32_t
        runs[kEntries / Mfma32x32::kSide];  // of a custom mask: the first key, plus 1 if partial
  };

  struct Shared {
    Stage stages[2];
    AddressRing address_rings[2];
  };

  using Addresses = Array<const char*, 2>;
  using Words = Array<uint32_t, kGroups>;

  struct TileKeys {
    Words valid, runs;  // as in the ring
  };

  static AL_DEVICE int half() { return uniform(wave_id()) / kHalfWaves; }

  // A barrier must follow. The first tile to `advance` is -1, which is empty.
  AL_DEVICE CdnaProducer(const AttentionParams& p, Shared& shared, const CtaTile& item)
      : p_(p), shared_(shared), item_(item), source_(p, item, item.keys) {
    look_up();
    enter_batch();
  }

  AL_DEVICE Addresses addresses(int tile) const {
    const int key = (tile & (kRingTiles - 1)) * kKeys + group() * Mfma32x32::kSide +
                    Mfma32x32::written_key(lane_id());
    return bit_cast<Addresses>(load<2>(&shared_.address_rings[half_].addresses[key]));
  }

  AL_DEVICE TileKeys keys(int tile) const {
    const AddressRing& ring = shared_.address_rings[half_];
    const int first = (tile & (kRingTiles - 1)) * kGroups;
    return {bit_cast<Words>(load<kGroups>(ring.valid + first)),
            Mask::kIsCustom ? bit_cast<Words>(load<kGroups>(ring.runs + first)) : Words{}};
  }

  // Puts a tile in its stage, and starts on the next. Barriers must lie between two calls.
  AL_DEVICE void advance(int tile, const Addresses& next) {
    wait_for_loads();
    if constexpr (!kHasFp8Scores<Policy>) {
      if (has_fp8()) widen_fp8();
    }
    land(shared_.stages[tile & 1]);
    if ((tile + 2) % kBatchTiles == 0) enter_batch();
    fetch(next);
  }

 private:
  static constexpr int kBatchTiles = kHalfThreads / kKeys, kRingTiles = 2 * kBatchTiles;
  static constexpr int kWavesPerGroup =
      kHalfWaves / kGroups;  // waves that share a group's subtiles
  static constexpr int kMostTiles = ceil_div(kKeyDim / Mfma32x32::kSide, kWavesPerGroup);
  static constexpr int kCopyBytes = Mfma32x32::kRun * sizeof(Key);
  static constexpr int kFewestTiles = kValueTiles / kWavesPerGroup;

  AL_DEVICE bool has_fp8() const { return Format::is_fp8(p_.k.dtype); }
  AL_DEVICE int group() const { return wave_ / kWavesPerGroup; }
  AL_DEVICE int subtile(int i) const { return wave_ % kWavesPerGroup + i * kWavesPerGroup; }
  AL_DEVICE bool has_subtile(int i) const {
    return i < kFewestTiles || (half_ == 0 && subtile(i) < kKeyDim / Mfma32x32::kSide);
  }

  AL_DEVICE void look_up() {
    run_ = Mask::run(p_, item_, key_);
    entry_ = key_ < item_.key_end ? source_.look_up(p_, run_.first) : PendingIndex{};
  }

  AL_DEVICE void enter_batch() {
    const RowIndex place = Keys::place(p_, Mask::kIsCustom ? run_.first : key_, entry_);
    const char* const address =
        half_ ? place.in(p_.v, item_.kv_head()) : place.in(p_.k, item_.kv_head());
    const int at = uint32_t(key_ - item_.key_begin) % AddressRing::kEntries;
    const LaneMask valid = ballot(bool(place));
    AddressRing& ring = shared_.address_rings[half_];
    ring.addresses[at] = place ? address : CopySource::kZeros;
    if (Mfma32x32::row() == 0) {
      ring.valid[at / Mfma32x32::kSide] = valid >> lane_id();
      if (Mask::kIsCustom) ring.runs[at / Mfma32x32::kSide] = run_.first + run_.is_partial;
    }
    key_ += kHalfThreads;
    look_up();
  }

  // Of fp8 keys that are to be widened, two lanes load the same 16.
  AL_DEVICE void fetch(const Addresses& rows) {
    const uint32_t column = subtile(0) * Mfma32x32::kSide + Mfma32x32::written_column(lane_id());
    const uint32_t offset = has_fp8() ? column / kCopyBytes * kCopyBytes : column * sizeof(X);
    const uint32_t width = half_ ? p_.output.width : p_.key_dim;
    const uint32_t stride = kWavesPerGroup * Mfma32x32::kSide * (has_fp8() ? 1 : sizeof(X));
    AL_UNROLL
    for (int i = 0; i < 2 * kMostTiles; ++i) {
      const bool exists =
          !Format::kIsNarrow || column + i / 2 * kWavesPerGroup * Mfma32x32::kSide < width;
      if (has_subtile(i / 2))
        copies_.start(i, nullptr, {(exists ? rows[i % 2] : CopySource::kZeros) + offset},
                      i / 2 * stride);
    }
  }

  AL_DEVICE void widen_fp8() {
    AL_UNROLL
    for (int i = 0; i < 2 * kMostTiles; ++i) {
      const auto halves = bit_cast<Array<Packed<fp8, 8>, 2>>(copies_.held[i]);
      const bool is_odd = lane_id() % 2;
      const Packed<fp8, 8> values{is_odd ? halves[1].word[0] : halves[0].word[0],
                                  is_odd ? halves[1].word[1] : halves[0].word[1]};
      const DType dtype = p_.k.dtype;
      const bool is_e5m2 = (Policy::kFeatures & kE5M2Rows) && dtype >= DType::kE5M2;
      copies_.held[i] = bit_cast<Packed<float, 4>>(
          WaveMatrix<X>::to_probs({is_e5m2 ? from_e5m2(values, dtype) : from_e4m3(values, dtype)}));
    }
  }

  static AL_DEVICE RunPair<Value> as_values(const RunPair<Key>& runs) {
    if constexpr (kHasFp8Scores<Policy>) {
      return {e4m3_run_to_fp16(runs[0]), e4m3_run_to_fp16(runs[1])};
    } else {
      return runs;
    }
  }

  AL_DEVICE void land(Stage& stage) const {
    const auto runs = bit_cast<Array<RunPair<Key>, kMostTiles>>(copies_.held);
    if (half_) {
      AL_UNROLL
      for (int i = 0; i < kFewestTiles; ++i)
        stage.values[group()][subtile(i)].write(as_values(runs[i]));
      return;
    }
    AL_UNROLL
    for (int i = 0; i < kMostTiles; ++i) {
      if (has_subtile(i)) stage.keys[group()].write(subtile(i), runs[i]);
    }
  }

  const AttentionParams& p_;
  Shared& shared_;
  const CtaTile& item_;
  const Keys source_;
  const int half_ = half(), wave_ = uniform(wave_id()) % kHalfWaves;
  int key_ = item_.key_begin + threadIdx.x % kHalfThreads;  // this thread's, in the next batch
  KeyRun run_;
  PendingIndex entry_;
  Copies<2 * kMostTiles, false, kCopyBytes> copies_{};
};

}  // namespace aiter_like
