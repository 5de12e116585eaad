// Takes the place of csrc/cuda/half.cuh, whose PTX g++ cannot compile.
#pragma once

namespace fusedopt {

inline float half_to_float(uint16_t half) { return shim::bit_cast<_Float16>(half); }
inline uint16_t float_to_half(float x) { return shim::bit_cast<uint16_t>(_Float16(x)); }

}  // namespace fusedopt
