// Sums and peaks in the contract's order: lanes in sequence, then neighbours in pairs. No atomics,
// and nothing that depends on the size of the GPU.
#pragma once

#include "core/stage.h"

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

// The same for the block.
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

// `count` partial results to one in float64, by a whole block.
template <class T>
FUSEDOPT_INLINE double folded(bool is_peak, const T* values, int64_t count) {
  double lane = 0;
  for (int64_t i = threadIdx.x; i < count; i += kFoldLanes) {
    lane = combine<double>(is_peak, lane, values[i]);
  }
  return across_block(is_peak, lane);
}

}  // namespace fusedopt
