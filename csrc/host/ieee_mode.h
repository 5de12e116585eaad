// Each thread has its own floating-point mode, and torch.set_flush_denormal changes only the
// caller's. Without this guard, results would depend on which thread took which chunk.
#pragma once

#include "core/table.h"

#ifdef __SSE__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace fusedopt {

// While it lives, this thread rounds to nearest and keeps denormals.
class IeeeMode {
 public:
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

#ifdef __SSE__
  FUSEDOPT_INLINE IeeeMode() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  FUSEDOPT_INLINE ~IeeeMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  FUSEDOPT_INLINE IeeeMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  FUSEDOPT_INLINE ~IeeeMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace fusedopt
