// The part of DLPack's binary interface that the snapshot uses: version 1, whose layout is fixed.
//
// DLPack's own header has no package, and declaring these few fields lets the build go without one.
// tests/test_build.py compares them with the copy of that header which comes with torch.
#pragma once

#include <cstdint>

namespace fusedopt::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr uint8_t kComplexCode = 5;

// A view of a tensor's metadata, which owns nothing. Strides count elements.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t dtype_code, dtype_bits;
  uint16_t dtype_lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// Describes a Python tensor without waiting for its device. On failure it sets a Python exception,
// and returns a number other than 0.
using Describe = int (*)(void* object, Tensor* result);

// The start of the table of functions in a tensor type's `__dlpack_c_exchange_api__`. Only the
// version may be read until the major version is known to match.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  void* older_api;
  void* unused_functions[3];
  // This may be null.
  Describe describe;
};

}  // namespace fusedopt::dlpack
