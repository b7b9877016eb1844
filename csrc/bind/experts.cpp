#include "params/experts.h"

#include <algorithm>
#include <utility>

#include "host/gating.h"

namespace aiter_like {
namespace {

using enum DType;
using Product = ProductParams;

constexpr DType kE4M3Types[] = {kE4M3, kE4M3Fnuz};

// The kernels count 16 bytes at a time, in 32 bits.
void check_rows(const TensorView& rows) {
  check(rows).dense_rows(16 / rows.item_bytes);
  check(rows).require((rows.size(0) - 1) * rows.stride(0) * rows.item_bytes < int64_t{1} << 36,
                      "span less than 64 GiB");
}

void check_weights(const TensorView& weights) {
  check(weights).dense_rows(16 / weights.item_bytes);
  for (int axis = 0; axis < weights.rank; ++axis) {
    check(weights).require(weights.strides[axis] || weights.shape[axis] <= 1,
                           "not be expanded, but axis ", axis, " has a stride of 0");
  }
}

// The time of a product for `groups` experts with `rows` each, in tiles of 1 / 2^shrink of the most
// rows. A quarter means sliced-K. With few rows, memory is busy once 60% of the GPU has work.
double estimate(const Product& p, double groups, double rows, int shrink, int compute_units) {
  constexpr double kStageTimes[] = {0.76, 0.52, 0.66};  // in microseconds, on an H200
  const int tile_rows = 1 << (log2_most_tile_rows(p.b.dtype) - shrink);
  const int slices = shrink == 2 ? Product::kSlabs : 1;
  const double tiles =
      groups * std::ceil(rows / tile_rows) * ceil_div(p.columns, Product::kTileColumns / slices);
  const double in_last = std::fmod(tiles, compute_units) / compute_units;
  const double last = in_last ? std::max(in_last, rows > 32 ? 1 : 0.6) : 0;
  const double stages =
      (std::floor(tiles / compute_units) + last) * (ceil_div(p.row_bytes, 128 * slices) + 1);
  return stages * (rows > 32 ? kStageTimes[shrink] : shrink == 2 ? 1.1 : 1);
}

void set_tiles(const Call& call, Product& p, int tiles, int log2_tile_rows) {
  p.tiles = tiles, p.log2_tile_rows = log2_tile_rows;
  p.column_tiles =
      FastDiv::by(ceil_div(p.columns, p.is_sliced ? Product::kSlabRows : Product::kTileColumns));
  call.count("tiles", int64_t{tiles} * p.column_tiles.divisor);
}

AL_OP(gemm_fp8, const TensorView& a, const TensorView& a_scale, const TensorView& b,
      const TensorView& b_scale, const OptionalTensor& bias, const TensorView& out) {
  const auto [m, k] = check(a).dims("M", "K");
  const auto [n, _] = check(b).dims("N", "K");
  check(a)
      .dtype(kE4M3Types)
      .require(k > 0 && k % kScaleBlock == 0, "have a positive multiple of 128 columns, got ",
               k.size);
  check_rows(a);
  check(b).shape({n, k}).dtype_of(a).require(n % 8 == 0, "have a multiple of 8 rows, got ", n.size);
  check_weights(b);
  const Dim blocks("K / 128", k / kScaleBlock);
  check(a_scale).shape({m, blocks}).dtype({kF32});
  check(b_scale).shape({Dim("ceil(N / 128)", ceil_div(n.size, kScaleBlock)), blocks}).dtype({kF32});
  check(out).shape({m, n}).dtype(k16Bit).dense_rows(8).writable();
  if (bias) check(*bias).shape({n}).dtype_of(out).dense_rows(8);
  if (out.numel() == 0) return;

  Product p{.a = strided<1>(a),
            .a_scale = strided<2>(a_scale),
            .a_rows = call.count("M", m),
            .b = strided<2>(b.unsqueeze(0)),
            .b_scale = strided<3>(b_scale.unsqueeze(0)),
            .bias = bias ? strided<1>(bias->unsqueeze(0)) : Strided<1>{},
            .experts = 1,
            .columns = call.count("N", n),
            .row_bytes = call.count("K", k),
            .dtype = out.dtype,
            .out = {strided<1>(out)}};
  const int shrink = std::ranges::min({0, 1, 2}, {}, [&](int shrink) {
    return estimate(p, 1, p.a_rows, shrink, call.stream().compute_units);
  });
  p.is_sliced = shrink == 2;
  const int log2_tile_rows = log2_most_tile_rows(b.dtype) - shrink;
  set_tiles(call, p, ceil_div(p.a_rows, 1 << log2_tile_rows), log2_tile_rows);
  launch(p, call.stream());
}

// An expert product's weights, with their scales and bias.
Product checked_product(const Call& call, const TensorView& w, const OptionalTensor& scale,
                        const OptionalTensor& bias, const TensorView& out) {
  check_weights(w);
  const Dim experts("experts", w.size(0));
  call.require(bool(scale) == is_fp8(w.dtype), w.name, "_scale must be ", scale ? "None" : "given",
               " for weights of ", w.dtype);
  if (scale) {
    check(*scale)
        .shape({experts, Dim("rows / 128", w.size(1) / kScaleBlock),
                Dim("columns / 128", w.size(2) / kScaleBlock)})
        .dtype({kF32});
  }
  if (bias) check(*bias).shape({experts, Dim("rows", w.size(1))}).dtype_of(out).dense_rows(8);
  return {.b = strided<2>(w),
          .b_scale = strided<3>(scale),
          .bias = strided<1>(bias),
          .experts = int(experts),
          .columns = call.count("rows of weights", w.size(1)),
          .row_bytes = call.count("bytes in a row of weights", w.size(2) * w.item_bytes),
          .dtype = out.dtype};
}

// Hands out the parts of one allocation. From address 0, it only measures them.
struct Scratch {
  uintptr_t next = 0;

  template <class T = char>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(std::exchange(next, next + round_up(count * sizeof(T), 256)));
  }

  // Scales that will be read in the rows' order lie block by block.
  OutputRows rows(int64_t rows, int64_t width, DType dtype, bool is_gathered = false) {
    const int64_t row_bytes = width * (is_fp8(dtype) ? 1 : 2), blocks = width / kScaleBlock;
    const Strided<1> values{take(rows * row_bytes), {row_bytes}, dtype};
    if (!is_fp8(dtype)) return {values};
    const Strided<2> scales{
        take(rows * blocks * 4), {is_gathered ? blocks * 4 : 4, is_gathered ? 4 : rows * 4}, kF32};
    return {values, scales, 7, group_scale_rule(dtype)};
  }
};

AL_OP(moe_experts, const TensorView& x, const TensorView& w1, const TensorView& w2,
      const TensorView& weights, const TensorView& expert_ids, const OptionalTensor& x_scale,
      const OptionalTensor& w1_scale, const OptionalTensor& w2_scale, const OptionalTensor& w1_bias,
      const OptionalTensor& w2_bias, std::string_view activation, std::optional<double> alpha,
      std::optional<double> limit, bool interleaved, int64_t first_expert,
      std::optional<int64_t> num_experts, const OptionalTensor& expert_map, const TensorView& out) {
  const auto [tokens, hidden] = check(x).dims("tokens", "hidden");
  const auto [experts, _, inner] = check(w2).dims("experts", "hidden", "I");
  const auto [__, top_k] = check(expert_ids).dims("tokens", "top_k");
  check(w1).shape({experts, Dim("2 I", 2 * inner), hidden}).dtype({kBF16, kF16, kE4M3, kE4M3Fnuz});
  check(w2).shape({experts, hidden, inner}).dtype_of(w1);
  const bool is_scaled = is_fp8(w1.dtype);
  const int multiple = is_scaled ? kScaleBlock : 8;
  call.require(hidden > 0 && inner > 0 && hidden % multiple == 0 && inner % multiple == 0,
               "hidden and I must be positive multiples of ", multiple, " for weights of ",
               w1.dtype, ", got ", hidden.size, " and ", inner.size);
  check(w1).require(experts > 0 && experts <= kMaxLocalExperts, "have 1 to ", kMaxLocalExperts,
                    " experts, got ", experts.size);
  is_scaled ? check(x).dtype({kBF16, kF16, w1.dtype}) : check(x).dtype_of(w1);
  check_rows(x);
  call.require(bool(x_scale) == is_fp8(x.dtype), "x_scale must be ", x_scale ? "None" : "given",
               " for an x of ", x.dtype);
  if (x_scale)
    check(*x_scale).shape({tokens, Dim("hidden / 128", hidden / kScaleBlock)}).dtype({kF32});
  check(expert_ids).shape({tokens, top_k}).dtype(kIndexTypes);
  check(expert_ids).require(top_k > 0, "have at least one choice for each token");
  check(weights).shape({tokens, top_k}).dtype({kF32, kBF16, kF16});
  x_scale ? check(out).dtype(k16Bit) : check(out).dtype_of(x);
  check(out).shape({tokens, hidden}).dense_rows(8).writable();
  if (expert_map) {
    call.require(first_expert == 0, "first_expert must be 0 with an expert_map, got ",
                 first_expert);
    check(*expert_map).shape({Dim("num_experts", num_experts.value_or(-1))}).dtype(kIndexTypes);
    num_experts = expert_map->size(0);
  }
  call.require(num_experts || first_expert == 0, "num_experts must be given with first_expert");
  const int all_experts = call.count("num_experts", num_experts.value_or(experts));
  call.require(first_expert >= 0 && first_expert <= all_experts - experts, "the ", experts.size,
               " experts from first_expert=", first_expert,
               " on must be among num_experts=", all_experts);
  const Gating gating = checked_gating(call, activation, alpha, limit, interleaved);
  Product up = checked_product(call, w1, w1_scale, w1_bias, out);
  Product down = checked_product(call, w2, w2_scale, w2_bias, out);
  const int pairs = call.count("tokens * top_k", tokens * top_k);
  call.count("tokens * hidden / 8", tokens * hidden / kActivationRun);
  call.count("tokens * top_k * I / 8", pairs * inner / kActivationRun);
  if (tokens == 0) return;

  // The counts stay on the device, so the tiles are chosen for tokens that choose at random.
  const Stream stream = call.stream();
  const double share = std::min(1., double(top_k) / all_experts);
  const double busy = std::max(1., experts * (1 - std::pow(1 - share, tokens.size)));
  const double rows = std::max(1., std::round(tokens * share * experts / busy));
  const int log2_most = log2_most_tile_rows(w1.dtype);
  for (Product* p : {&up, &down}) {
    const auto time = [&](int shrink) {
      return estimate(*p, std::round(busy), rows, shrink, stream.compute_units);
    };
    p->is_sliced = rows <= 1 << (log2_most - 3) && time(2) < time(0);
  }
  const int log2_tile_rows = log2_most - 2 * (up.is_sliced || down.is_sliced);
  const int tiles = std::min<int>(pairs, (pairs >> log2_tile_rows) + experts);

  const bool quantizes = is_scaled && !x_scale;
  RowGroup* groups;
  int *row_of_pair, *claimed_tiles, *block_counts;
  OutputRows input{strided<1>(x), strided<2>(x_scale)}, activated, results;
  const auto lay_out = [&](Scratch scratch) {
    groups = scratch.take<RowGroup>(tiles), row_of_pair = scratch.take<int>(int64_t{2} * pairs);
    claimed_tiles = scratch.take<int>(2);
    block_counts =
        scratch.take<int>(pairs > SortParams::kFewPairs ? SortParams::kMostBlocks * up.experts : 0);
    if (quantizes) input = scratch.rows(x.size(0), x.size(1), w1.dtype, true);
    activated = scratch.rows(pairs, w2.size(2), w1.dtype);
    up.out = up.is_sliced ? scratch.rows(pairs, up.columns, out.dtype) : activated;
    results = scratch.rows(pairs, down.columns, out.dtype);
    return scratch.next;
  };
  lay_out({reinterpret_cast<uintptr_t>(call.scratch(lay_out({})))});
  const FastDiv row_runs = FastDiv::by(hidden / kActivationRun);
  for (Product* p : {&up, &down}) {
    p->groups = groups, p->claimed_tiles = claimed_tiles + (p == &down);
    set_tiles(call, *p, tiles, log2_tile_rows);
  }
  up.a = input.values, up.a_scale = input.scales, up.a_rows = int(tokens);
  up.gather = row_of_pair + pairs, up.is_gated = !up.is_sliced, up.gating = gating;
  up.being_sorted = {
      strided<2>(expert_ids),
      FastDiv::by(top_k),
      pairs,
      int(first_expert),
      int(experts),
      indices(expert_map),
      call.bound(expert_ids, all_experts, "holds an id past num_experts; it added nothing")};
  if (expert_map)
    up.being_sorted.own_experts =
        call.bound(*expert_map, experts, "names an expert past those of w1; it added nothing");
  down.a = activated.values, down.a_scale = activated.scales, down.a_rows = pairs;
  down.follows_product = true, down.out = results;

  launch(SortParams{up.being_sorted,

                    row_of_pair, row_of_pair + pairs, groups, claimed_tiles, block_counts, tiles,
                    log2_tile_rows, strided<1>(x), quantizes ? input : OutputRows{}, int(tokens),
                    row_runs},
         stream);
  launch(up, stream);
  if (!up.is_gated) {
    launch(ActivationParams{up.out.values, activated, gating, pairs,
                            FastDiv::by(inner / kActivationRun)},
           stream);
  }
  launch(down, stream);
  launch(WeightedSumParams{results.values, strided<1>(out), strided<2>(weights), row_of_pair,
                           int(tokens), int(top_k), row_runs},
         stream);
}

}  // namespace
}  // namespace aiter_like
