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

// Over the lanes of `count` packs, which it overwrites. Static: each instruction set has its own.
template <bool kIsPeak>
static float in_pairs(Floats* packs, int count) {
  const auto paired = [](Floats a, Floats b) __attribute__((always_inline)) {
    const auto [even, odd] = neighbours(a, b);
    return combine(kIsPeak, even, odd);
  };
  for (; count > 1; count /= 2) {
    for (int i = 0; i < count / 2; ++i) packs[i] = paired(packs[2 * i], packs[2 * i + 1]);
  }
  Floats last = packs[0];
  for (int lanes = kWidth; lanes > 1; lanes /= 2) last = paired(last, last);
  return last[0];
}

FUSEDOPT_INLINE float in_pairs(bool is_peak, Floats* packs, int count) {
  return is_peak ? in_pairs<true>(packs, count) : in_pairs<false>(packs, count);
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
