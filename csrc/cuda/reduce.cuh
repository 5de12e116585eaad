// Sums in the contract's order: lanes in sequence, then neighbours in pairs. No atomics, and
// nothing that depends on the size of the GPU.
#pragma once

#include "cuda/pack.cuh"

namespace fusedopt {

template <int kCount, class T>
FUSEDOPT_INLINE T pairwise_sum(const T* lanes) {
  if constexpr (kCount == 1) {
    return lanes[0];
  } else {
    return pairwise_sum<kCount / 2>(lanes) + pairwise_sum<kCount / 2>(lanes + kCount / 2);
  }
}

// Every thread of the block must call this, and each gets the sum.
template <class T>
FUSEDOPT_INLINE T block_sum(T value) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ T warp_sums[kWarps];

  FUSEDOPT_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(0xFFFFFFFFu, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const T sum = pairwise_sum<kWarps>(warp_sums);
  __syncthreads();  // the next call writes warp_sums again
  return sum;
}

// The float64 sum of `count` partial sums, by a whole block.
template <class T>
FUSEDOPT_INLINE double folded(const T* values, int64_t count) {
  double lane = 0;
  for (int64_t i = threadIdx.x; i < count; i += kFoldLanes) lane += values[i];
  return block_sum(lane);
}

}  // namespace fusedopt
