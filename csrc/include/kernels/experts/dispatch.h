// The launches that are the same on both vendors. Each launch file includes this once.
#pragma once

#include "kernels/activation/activation.h"
#include "kernels/experts/portable.h"
#include "kernels/experts/sort.h"
#include "kernels/experts/weighted_sum.h"

namespace aiter_like {

void launch(const SortParams& p, const Stream& stream) { SortPairs::launch(p, stream); }

void launch(const WeightedSumParams& p, const Stream& stream) { WeightedSum::launch(p, stream); }

}  // namespace aiter_like
