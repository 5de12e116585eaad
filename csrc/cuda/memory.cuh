// Loads and stores packs in global memory.
//
// A whole pack at an aligned address moves in 16-byte accesses, or in one of 8 bytes if it holds
// codes. Any other pack moves element by element. Alignment is tested for each tensor separately,
// so a gradient at an odd offset in a DDP bucket does not slow the accesses to its parameter and
// state.
#pragma once

#include "cuda/pack.cuh"

namespace fusedopt {

// The table holds addresses as integers, so the compiler cannot tell which memory they point to.
// Told that it is global memory, the compiler emits LDG and STG instead of generic accesses.
template <class T>
FUSEDOPT_INLINE T* global(const void* address) {
  __builtin_assume(__isGlobal(address));
  return static_cast<T*>(const_cast<void*>(address));
}

// Tells the compiler that `is_wide` holds for a whole pack at `address`.
FUSEDOPT_INLINE void* known_aligned(void* address, int element_bytes) {
  __builtin_assume(reinterpret_cast<uintptr_t>(address) % (element_bytes == 1 ? 8 : 16) == 0);
  return address;
}

template <class Access = uint4>
FUSEDOPT_INLINE bool is_wide(const void* address, int count) {
  return count == kWidth && reinterpret_cast<uintptr_t>(address) % sizeof(Access) == 0;
}

FUSEDOPT_INLINE void load_wide(const void* from, uint32_t* to) {
  const uint4 words = *static_cast<const uint4*>(from);
  to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
}

FUSEDOPT_INLINE void store_wide(void* to, const uint32_t* from) {
  *static_cast<uint4*>(to) = make_uint4(from[0], from[1], from[2], from[3]);
}

template <class T>
FUSEDOPT_INLINE Words load_narrow(const T* from, int count) {
  return each_lane([&](int i) { return i < count ? uint32_t(from[i]) : 0u; });
}

template <class T>
FUSEDOPT_INLINE void store_narrow(T* to, int count, Words x) {
  FUSEDOPT_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if (i < count) to[i] = T(x.lane[i]);
  }
}

// A load's result, with its elements as they lie in memory.
using Loaded = Words;

FUSEDOPT_INLINE Words unpack32(Loaded x) { return x; }

// Packs eight 16-bit values into the first four lanes, as they lie in memory.
FUSEDOPT_INLINE Loaded pack16(Halves x) {
  return each_lane(
      [&](int i) { return i < kWidth / 2 ? x.lane[2 * i] | x.lane[2 * i + 1] << 16 : 0u; });
}

FUSEDOPT_INLINE Halves unpack16(Loaded x) {
  return each_lane([&](int i) { return i % 2 ? x.lane[i / 2] >> 16 : x.lane[i / 2] & 0xFFFFu; });
}

// Packs eight bytes into the first two lanes, as they lie in memory.
FUSEDOPT_INLINE Loaded pack8(Words x) {
  const auto four = [&](const uint32_t* b) {
    return b[0] + (b[1] << 8) + (b[2] << 16) + (b[3] << 24);
  };
  return each_lane([&](int i) { return i < kWidth / 4 ? four(x.lane + 4 * i) : 0u; });
}

FUSEDOPT_INLINE Words unpack8(Loaded x) {
  return each_lane([&](int i) { return x.lane[i / 4] >> i % 4 * 8 & 0xFFu; });
}

FUSEDOPT_INLINE Words load32(const void* address, int count) {
  const uint32_t* from = global<uint32_t>(address);
  if (!is_wide(from, count)) return load_narrow(from, count);
  Words x;
  load_wide(from, x.lane);
  load_wide(from + 4, x.lane + 4);
  return x;
}

// Returns the values still packed, because unpacking them would make the thread wait for the load.
// The caller applies `unpack16` later.
FUSEDOPT_INLINE Loaded load16(const void* address, int count) {
  const uint16_t* from = global<uint16_t>(address);
  if (!is_wide(from, count)) return pack16(load_narrow(from, count));
  Words x = 0u;
  load_wide(from, x.lane);
  return x;
}

FUSEDOPT_INLINE Loaded load8(const void* address, int count) {
  const uint8_t* from = global<uint8_t>(address);
  if (!is_wide<uint2>(from, count)) return pack8(load_narrow(from, count));
  const uint2 words = *reinterpret_cast<const uint2*>(from);
  Words x = 0u;
  x.lane[0] = words.x, x.lane[1] = words.y;
  return x;
}

FUSEDOPT_INLINE void store32(void* address, int count, Words x) {
  uint32_t* to = global<uint32_t>(address);
  if (!is_wide(to, count)) return store_narrow(to, count, x);
  store_wide(to, x.lane);
  store_wide(to + 4, x.lane + 4);
}

FUSEDOPT_INLINE void store16(void* address, int count, Halves x) {
  uint16_t* to = global<uint16_t>(address);
  if (!is_wide(to, count)) return store_narrow(to, count, x);
  store_wide(to, pack16(x).lane);
}

FUSEDOPT_INLINE void store8(void* address, int count, Words x) {
  uint8_t* to = global<uint8_t>(address);
  if (!is_wide<uint2>(to, count)) return store_narrow(to, count, x);
  const Words packed = pack8(x);
  *reinterpret_cast<uint2*>(to) = make_uint2(packed.lane[0], packed.lane[1]);
}

}  // namespace fusedopt
