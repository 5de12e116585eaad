// Sums and peaks in the order that docs/numerics.md specifies: each lane adds its values in
// sequence, and then neighbouring lanes are added in pairs.
#pragma once

#include "core/tile.h"

namespace fusedopt {

// Returns how many lanes `count` values occupy, rounded up to a power of two between `least` and
// `most`. The other lanes would hold +0, so leaving them out changes no sum.
FUSEDOPT_INLINE int lanes_in_use(int64_t count, int least, int most) {
  int lanes = least;
  while (lanes < most && lanes < count) lanes *= 2;
  return lanes;
}

FUSEDOPT_INLINE Floats paired(bool is_peak, Floats a, Floats b) {
  const auto [even, odd] = neighbours(a, b);
  return combine(is_peak, even, odd);
}

// Combines neighbouring lanes in pairs, again and again, until `kCount` packs have become one.
template <int kCount>
FUSEDOPT_INLINE Floats into_one(bool is_peak, const Floats* packs) {
  if constexpr (kCount == 1) {
    return packs[0];
#ifdef __AVX2__
  } else if constexpr (kCount == kWidth) {
    // Shuffles are cheapest within each quad of a register. So two rounds of pairs stay within the
    // quads, and only the few packs that are left exchange whole quads.
    const auto combined = [&](Neighbours lanes) FUSEDOPT_INLINE_LAMBDA {
      return combine(is_peak, lanes.even, lanes.odd);
    };
    const auto of_four = [&](int first) FUSEDOPT_INLINE_LAMBDA {
      const Floats* four = packs + first;
      return combined(neighbours_in_quads(combined(neighbours_in_quads(four[0], four[1])),
                                          combined(neighbours_in_quads(four[2], four[3]))));
    };
    const auto of_eight = [&](int first) FUSEDOPT_INLINE_LAMBDA {
      return combined(neighbouring_quads(of_four(first), of_four(first + 4)));
    };
    return kWidth == 8 ? of_eight(0) : combined(neighbouring_quads(of_eight(0), of_eight(8)));
#endif
  } else {
    return paired(is_peak, into_one<kCount / 2>(is_peak, packs),
                  into_one<kCount / 2>(is_peak, packs + kCount / 2));
  }
}

// Reduces all lanes of `count` packs to one number. `count` must be a power of two.
template <bool kIsPeak, int kMost>
float in_pairs(const Floats* packs, int count) {
  if constexpr (kMost > 1) {
    if (count < kMost) return in_pairs<kIsPeak, kMost / 2>(packs, count);
  }
  Floats last = into_one<kMost>(kIsPeak, packs);
  FUSEDOPT_UNROLL
  for (int lanes = kWidth; lanes > 1; lanes /= 2) last = paired(kIsPeak, last, last);
  return last[0];
}

// Reduces `count` partial results to one number, in float64.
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

// Folds some of the `most` lines that start at `line`, and returns how many. Neighbouring lines of
// one matrix go together, because their partial results share cache lines.
template <bool kIsPeak>
int fold_neighbours(Row row, LineReduction reduction, int64_t line, int most) {
  constexpr int kTogether = 256;
  const LinePartials partials(row, reduction, line);
  const auto [_, size, inner, outer] = partials.lines();
  if (inner > 1 || size == 1) {
    partials.store_result(partials.in_sequence(kIsPeak));
    return 1;
  }
  const int count = at_most(at_most(kTogether, most), size - line % size);
  double results[kTogether];
  for (int i = 0; i < count; ++i) results[i] = 0;
  for (const float* next = partials.first(); next < partials.first() + outer * size; next += size) {
    for (int i = 0; i < count; ++i) results[i] = combine<double>(kIsPeak, results[i], next[i]);
  }
  for (int i = 0; i < count; ++i) partials.store_result(float(results[i]), i);
  return count;
}

}  // namespace fusedopt
