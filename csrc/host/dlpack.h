// The part of DLPack's stable C interface (version 1.3) that describes a tensor without owning it.
#pragma once

#include <cstdint>

namespace fusedopt::dlpack {

constexpr const char* kAttribute = "__dlpack_c_exchange_api__";
constexpr const char* kCapsuleName = "dlpack_exchange_api";
constexpr uint32_t kMajorVersion = 1;
constexpr uint8_t kComplex = 5;

struct Tensor {
  void* data;
  int32_t device_type, device_index;
  int32_t ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;

  int64_t address() const { return reinterpret_cast<intptr_t>(data) + int64_t(byte_offset); }

  // Elements from the first to the last, if there are any.
  int64_t extent() const {
    int64_t last = 0;
    for (int dim = 0; dim < ndim; ++dim) last += (shape[dim] - 1) * strides[dim];
    return last + 1;
  }
};

struct ExchangeApi {
  uint32_t major, minor;
  void* older_api;
  void* owning_conversions[3];
  // Returns 0, or -1 with a Python error set. May be null.
  int (*describe)(void* object, Tensor* out);
};

}  // namespace fusedopt::dlpack
