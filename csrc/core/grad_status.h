// Decides whether a step is skipped, and keeps the history of those decisions.
#pragma once

#include "core/primitives.h"

namespace fusedopt {

FUSEDOPT_INLINE double& field(double* history, History which) { return history[int(which)]; }

// Returns whether `norm` is a spike: more than `limit` sample standard deviations above the mean of
// the recent norms. A spike joins the window as at most that bound, or twice the latest entry. So
// one huge norm cannot hide the next spike, and yet a lasting rise soon stops counting as one.
FUSEDOPT_INLINE bool note_norm(double* history, double norm, double limit) {
  double* window = &field(history, History::kWindow);
  const int64_t seen = int64_t(field(history, History::kNormsSeen));
  const int count = at_most(kSpikeWindow, seen);
  const auto oldest_first = [&](int i) { return window[(seen - count + i) % kSpikeWindow]; };
  double bound = 0, most = 0;
  if (count > 0) {
    double sum = 0, squares = 0;
    for (int i = 0; i < count; ++i) sum += oldest_first(i);
    const double mean = sum / count;
    for (int i = 0; i < count; ++i) squares += (oldest_first(i) - mean) * (oldest_first(i) - mean);
    bound = mean + limit * root(squares / (count > 1 ? count - 1 : 1));
    const double doubled = 2 * oldest_first(count - 1);
    most = bound > doubled ? bound : doubled;
  }
  // A window of zeros could never grow by doubling.
  window[seen % kSpikeWindow] = most > 0 && norm > most ? most : norm;
  field(history, History::kNormsSeen) += 1;
  return count >= kLeastNorms && norm > bound;
}

// Writes the gradient status and updates the history. Exactly one thread must call this. `squares`
// is the sum of all squared gradients, and `nonfinite` is nonzero (a NaN) if any square is not
// finite.
FUSEDOPT_INLINE void write_grad_status(const GradStatusInputs& inputs, double squares,
                                       double nonfinite) {
  const float norm = float(root(squares));
  bool skip = inputs.found_inf != nullptr && *inputs.found_inf != 0;
  skip = skip || (inputs.skip_nonfinite && nonfinite != 0);
  if (double* history = reinterpret_cast<double*>(inputs.controls[0])) {
    // The norm of finite gradients can overflow. Such a step is skipped without noting its norm,
    // which would make the window's mean infinite.
    if (const double limit = same_bits<double>(inputs.controls[1]); limit != 0 && !skip) {
      skip = norm - norm != 0 || note_norm(history, norm, limit);
    }
    field(history, History::kSkipped) += skip;
    field(history, History::kInARow) = skip ? field(history, History::kInARow) + 1 : 0;
  }
  inputs.status[0] = {norm, skip};
  inputs.status[1] = {norm, !skip};
}

}  // namespace fusedopt
