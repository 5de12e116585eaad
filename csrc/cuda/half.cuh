// The two conversions of fp16. They are spelt in PTX, so that NVRTC needs none of CUDA's headers.
#pragma once

#include "core/basics.h"

namespace fusedopt {

FUSEDOPT_INLINE float half_to_float(uint16_t half) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(half));
  return result;
}

FUSEDOPT_INLINE uint16_t float_to_half(float x) {
  uint16_t result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(x));
  return result;
}

}  // namespace fusedopt
