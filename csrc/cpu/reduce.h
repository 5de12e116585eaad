// Sums and peaks in the contract's order: lanes in sequence, then neighbours in pairs.
#pragma once

#include "core/stage.h"

namespace fusedopt {

// The lanes that `count` values reach, as a power of two. The others hold +0, which no sum notices.
FUSEDOPT_INLINE int lanes_in_use(int64_t count, int least, int most) {
  int lanes = least;
  while (lanes < most && lanes < count) lanes *= 2;
  return lanes;
}

FUSEDOPT_INLINE Floats paired(bool is_peak, Floats a, Floats b) {
  const auto [even, odd] = neighbours(a, b);
  return combine(is_peak, even, odd);
}

// Neighbouring lanes in pairs, until `kCount` packs have become one.
template <int kCount>
FUSEDOPT_INLINE Floats into_one(bool is_peak, const Floats* packs) {
  if constexpr (kCount == 1) {
    return packs[0];
  } else {
    return paired(is_peak, into_one<kCount / 2>(is_peak, packs),
                  into_one<kCount / 2>(is_peak, packs + kCount / 2));
  }
}

// Over all lanes of `count` packs, which is a power of two. Static, so that each instruction set
// has its own.
template <bool kIsPeak, int kMost>
static float in_pairs(const Floats* packs, int count) {
  if constexpr (kMost > 1) {
    if (count < kMost) return in_pairs<kIsPeak, kMost / 2>(packs, count);
  }
  Floats last = into_one<kMost>(kIsPeak, packs);
  FUSEDOPT_UNROLL
  for (int lanes = kWidth; lanes > 1; lanes /= 2) last = paired(kIsPeak, last, last);
  return last[0];
}

// `count` partial results to one in float64.
template <class T>
FUSEDOPT_INLINE double folded(bool is_peak, const T* values, int64_t count) {
  int used = lanes_in_use(count, 1, kFoldLanes);
  double lanes[kFoldLanes];
  for (int lane = 0; lane < used; ++lane) lanes[lane] = 0;
  for (int64_t i = 0; i < count; ++i) {
    lanes[i % kFoldLanes] = combine<double>(is_peak, lanes[i % kFoldLanes], values[i]);
  }
  for (; used > 1; used /= 2) {
    for (int i = 0; i < used / 2; ++i) lanes[i] = combine(is_peak, lanes[2 * i], lanes[2 * i + 1]);
  }
  return lanes[0];
}

}  // namespace fusedopt
