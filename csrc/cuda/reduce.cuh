// Sums and peaks in the order that docs/numerics.md specifies: each lane adds its values in
// sequence, and then neighbouring lanes are added in pairs. Nothing here uses atomics or depends on
// the size of the GPU, so every GPU gives the same bits.
#pragma once

#include "core/tile.h"

namespace fusedopt {

template <int kCount, class T>
FUSEDOPT_INLINE T in_pairs(bool is_peak, const T* lanes) {
  if constexpr (kCount == 1) {
    return lanes[0];
  } else {
    return combine(is_peak, in_pairs<kCount / 2>(is_peak, lanes),
                   in_pairs<kCount / 2>(is_peak, lanes + kCount / 2));
  }
}

FUSEDOPT_INLINE float across_pack(bool is_peak, Floats x) {
  return in_pairs<kWidth>(is_peak, x.lane);
}

// Every thread of the warp must call this, and each gets the result.
template <class T>
FUSEDOPT_INLINE T across_warp(bool is_peak, T value) {
  FUSEDOPT_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = combine(is_peak, value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
  }
  return value;
}

// Every thread of the block must call this, and each gets the result.
template <class T>
FUSEDOPT_INLINE T across_block(bool is_peak, T value) {
  __shared__ T warp_results[kWarps];

  value = across_warp(is_peak, value);
  if (threadIdx.x % kWarpSize == 0) warp_results[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const T result = in_pairs<kWarps>(is_peak, warp_results);
  __syncthreads();  // the next call writes warp_results again
  return result;
}

// Reduces `count` partial results to one number, in float64. The whole block must call this.
template <class T>
FUSEDOPT_INLINE double folded(bool is_peak, const T* values, int64_t count) {
  double lane = 0;
  for_each_loaded(values, 1, threadIdx.x, kFoldLanes, count,
                  [&](T value) { lane = combine<double>(is_peak, lane, value); });
  return across_block(is_peak, lane);
}

// Folds one line with a whole block, and gives the same bits as adding in sequence would.
//
// The threads add in another order. In any order, a float64 sum of n numbers is off by less than
// n * 2^-52 times the sum of their magnitudes. So the sequential sum lies within twice that bound
// of ours, and if the whole interval rounds to one float, that is the result. Otherwise, which for
// positive terms is about once in a thousand, the line is added in sequence after all.
FUSEDOPT_INLINE float folded_long_line(bool is_peak, const LinePartials& partials) {
  double total = 0, magnitudes = 0;
  partials.for_each(threadIdx.x, kThreads, [&](float partial) {
    total = combine<double>(is_peak, total, partial);
    magnitudes += magnitude(double(partial));
  });
  total = across_block(is_peak, total);
  if (is_peak) return float(total);
  const double margin = across_block(false, magnitudes) * double(partials.count()) * 0x1p-51;
  const float low = float(total - margin), high = float(total + margin);
  return low == high ? high : partials.in_sequence(false);
}

}  // namespace fusedopt
