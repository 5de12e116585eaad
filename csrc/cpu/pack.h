// A pack on the CPU: one vector register, in the compiler's vector extensions. The build flags
// choose the width; without AVX2 this is portable code.
#pragma once

#include "core/table.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace fusedopt {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
using Mask = int32_t __attribute__((vector_size(4 * kWidth)));
using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));
using Bytes = uint8_t __attribute__((vector_size(kWidth)));

FUSEDOPT_INLINE Floats as_floats(Words x) { return Floats(x); }
FUSEDOPT_INLINE Words as_words(Floats x) { return Words(x); }
FUSEDOPT_INLINE Words splat(uint32_t x) { return x - Words{}; }
FUSEDOPT_INLINE Floats splat(float x) { return x - Floats{}; }  // adding would lose a -0
FUSEDOPT_INLINE Floats select(Mask test, Floats a, Floats b) { return test ? a : b; }
FUSEDOPT_INLINE Words select(Mask test, Words a, Words b) { return test ? a : b; }

FUSEDOPT_INLINE double root(double x) { return __builtin_sqrt(x); }

FUSEDOPT_INLINE Words larger(Words a, Words b) { return a < b ? b : a; }

FUSEDOPT_INLINE Floats bit_pattern(Floats x) { return __builtin_convertvector(Mask(x), Floats); }
FUSEDOPT_INLINE Floats from_bit_pattern(Floats x) {
  return Floats(__builtin_convertvector(x, Mask));
}

// The lanes of two packs, split into the even-numbered and the odd-numbered ones. Adding the two
// halves adds each lane to its neighbour.
struct Neighbours {
  Floats even, odd;
};

// An x86 shuffle with these controls takes parts 0 and 2, or 1 and 3, of each of its operands.
constexpr int kEven = 0b10'00'10'00, kOdd = 0b11'01'11'01;

FUSEDOPT_INLINE Words lane_numbers() {
  Words numbers = {};
  FUSEDOPT_UNROLL
  for (int i = 0; i < kWidth; ++i) numbers[i] = uint32_t(i);
  return numbers;
}

// Four floats on every instruction set, for rows that are much shorter than a pack.
using Quad = float __attribute__((vector_size(16)));
constexpr int kQuad = 4;

template <class Test>
FUSEDOPT_INLINE Quad select(Test test, Quad a, Quad b) {
  return test ? a : b;
}

// An out-of-order core overlaps loads by itself, so a reduction need not group them.
constexpr int kLoadsAtOnce = 1;

#if defined(__AVX512F__)

// The intrinsics below are the masked forms, with all lanes set, because GCC 12 warns about an
// undefined operand inside the plain forms.
constexpr __mmask16 kAll = 0xFFFF;

FUSEDOPT_INLINE bool any(Mask x) { return _mm512_movepi32_mask(__m512i(x)); }
FUSEDOPT_INLINE Floats root(Floats x) { return _mm512_maskz_sqrt_ps(kAll, x); }
FUSEDOPT_INLINE Neighbours neighbours(Floats a, Floats b) {
  const Words even = lane_numbers() * 2u;
  return {_mm512_permutex2var_ps(a, __m512i(even), b),
          _mm512_permutex2var_ps(a, __m512i(even + 1u), b)};
}
FUSEDOPT_INLINE Neighbours neighbours_in_quads(Floats a, Floats b) {
  return {_mm512_maskz_shuffle_ps(kAll, a, b, kEven), _mm512_maskz_shuffle_ps(kAll, a, b, kOdd)};
}
FUSEDOPT_INLINE Neighbours neighbouring_quads(Floats a, Floats b) {
  return {_mm512_maskz_shuffle_f32x4(kAll, a, b, kEven),
          _mm512_maskz_shuffle_f32x4(kAll, a, b, kOdd)};
}
FUSEDOPT_INLINE Words extend(Halves x) {
  return Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x)));
}
FUSEDOPT_INLINE Halves narrow(Words x) {
  return Halves(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(x)));
}
FUSEDOPT_INLINE Words extend(Bytes x) {
  return Words(_mm512_maskz_cvtepu8_epi32(kAll, __m128i(x)));
}
FUSEDOPT_INLINE Bytes low_bytes(Words x) {
  return Bytes(_mm512_maskz_cvtepi32_epi8(kAll, __m512i(x)));
}
FUSEDOPT_INLINE void store_block(uint8_t* to, const Words* codes) {
  const __m512i halves = _mm512_packus_epi32(__m512i(codes[0]), __m512i(codes[1]));
  // Packing interleaves its operands in groups of four, and the permutation undoes that.
  const Words order = {0, 4, 8, 12, 1, 5, 9, 13};
  const __m512i bytes =
      _mm512_maskz_permutexvar_epi32(kAll, __m512i(order), _mm512_packus_epi16(halves, halves));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_extracti64x4_epi64(0xF, bytes, 0));
}
FUSEDOPT_INLINE Floats from_fp16(Halves x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
FUSEDOPT_INLINE Halves to_fp16(Floats x) {
  return Halves(_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__AVX2__)

FUSEDOPT_INLINE bool any(Mask x) { return _mm256_movemask_ps(__m256(x)); }
FUSEDOPT_INLINE Floats root(Floats x) { return _mm256_sqrt_ps(x); }
FUSEDOPT_INLINE Neighbours neighbours_in_quads(Floats a, Floats b) {
  return {_mm256_shuffle_ps(a, b, kEven), _mm256_shuffle_ps(a, b, kOdd)};
}
FUSEDOPT_INLINE Neighbours neighbouring_quads(Floats a, Floats b) {
  return {_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31)};
}
FUSEDOPT_INLINE Neighbours neighbours(Floats a, Floats b) {
  const auto [low, high] = neighbouring_quads(a, b);
  return neighbours_in_quads(low, high);
}
FUSEDOPT_INLINE Words extend(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
FUSEDOPT_INLINE Halves narrow(Words x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
}
FUSEDOPT_INLINE Words extend(Bytes x) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(x))));
}
FUSEDOPT_INLINE Bytes low_bytes(Words x) {
  const __m128i halves = __m128i(narrow(x));
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
FUSEDOPT_INLINE void store_block(uint8_t* to, const Words* codes) {
  const __m256i low = _mm256_packus_epi32(__m256i(codes[0]), __m256i(codes[1]));
  const __m256i high = _mm256_packus_epi32(__m256i(codes[2]), __m256i(codes[3]));
  // Packing interleaves its operands in groups of four, and the permutation undoes that.
  const Words order = {0, 4, 1, 5, 2, 6, 3, 7};
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), __m256i(order));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bytes);
}
FUSEDOPT_INLINE Floats from_fp16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
FUSEDOPT_INLINE Halves to_fp16(Floats x) {
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

FUSEDOPT_INLINE bool any(Mask x) { return x[0] | x[1] | x[2] | x[3]; }
FUSEDOPT_INLINE Floats root(Floats x) {
  FUSEDOPT_UNROLL
  for (int i = 0; i < kWidth; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
FUSEDOPT_INLINE Neighbours neighbours(Floats a, Floats b) {
  return {Floats{a[0], a[2], b[0], b[2]}, Floats{a[1], a[3], b[1], b[3]}};
}
FUSEDOPT_INLINE Words extend(Halves x) { return __builtin_convertvector(x, Words); }
FUSEDOPT_INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
FUSEDOPT_INLINE Words extend(Bytes x) { return __builtin_convertvector(x, Words); }
FUSEDOPT_INLINE Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }
FUSEDOPT_INLINE void store_block(uint8_t* to, const Words* codes) {
  for (int i = 0; i < kBlock; ++i) to[i] = uint8_t(codes[i / kWidth][i % kWidth]);
}

// fp16's exponent bias is 112 below fp32's, and its denormals count in units of 2^-24, which is
// also the spacing of fp32 values above one half.
constexpr uint32_t kRebias = 112u << 23;
constexpr uint32_t kOneHalf = 0x3F000000u;

FUSEDOPT_INLINE Floats from_fp16(Halves halves) {
  const Words x = extend(halves), magnitude = x & 0x7FFFu;
  const Words normal = (magnitude << 13) + kRebias;
  const Words denormal = as_words(as_floats(magnitude | kOneHalf) - 0.5f);
  const Words finite = select(magnitude < 0x0400u, denormal, normal);
  return as_floats(select(magnitude < 0x7C00u, finite, normal + kRebias) | (x & 0x8000u) << 16);
}

FUSEDOPT_INLINE Halves to_fp16(Floats x) {
  const Words bits = as_words(x) & 0x7FFFFFFFu;
  const Floats magnitude = as_floats(bits);
  const Words normal = (bits - kRebias + 0xFFFu + (bits >> 13 & 1u)) >> 13;
  const Words denormal = as_words(magnitude + 0.5f) - kOneHalf;
  const Words finite = select(magnitude < 0x1p-14f, denormal, normal);
  const Words beyond = select(x != x, splat(0x7E00u), splat(0x7C00u));
  return narrow(select(magnitude < 0x1p16f, finite, beyond) | (as_words(x) >> 16 & 0x8000u));
}

#endif

// With a constant count, as in a kernel's main loop, these copies are single unaligned moves.
template <class Pack>
FUSEDOPT_INLINE Pack read(const void* from, int count) {
  Pack pack = {};
  std::memcpy(&pack, from, count * sizeof pack[0]);
  return pack;
}

template <class Pack>
FUSEDOPT_INLINE void write(void* to, int count, Pack pack) {
  std::memcpy(to, &pack, count * sizeof pack[0]);
}

// Unaligned moves cost nothing more here.
FUSEDOPT_INLINE void* known_aligned(void* address, int) { return address; }

// A load fills one of the two, and the compiler keeps only that one.
struct Loaded {
  Words words = {};
  Halves halves = {};
};

FUSEDOPT_INLINE Words load32(const void* from, int count) { return read<Words>(from, count); }
FUSEDOPT_INLINE Loaded load16(const void* from, int count) {
  return {Words{}, read<Halves>(from, count)};
}
FUSEDOPT_INLINE Words load8(const void* from, int count) {
  return extend(read<Bytes>(from, count));
}
FUSEDOPT_INLINE Words unpack32(Loaded loaded) { return loaded.words; }
FUSEDOPT_INLINE Halves unpack16(Loaded loaded) { return loaded.halves; }
FUSEDOPT_INLINE Words unpack8(Loaded loaded) { return loaded.words; }
FUSEDOPT_INLINE void store32(void* to, int count, Words x) { write(to, count, x); }
FUSEDOPT_INLINE void store16(void* to, int count, Halves x) { write(to, count, x); }
FUSEDOPT_INLINE void store8(void* to, int count, Words x) { write(to, count, low_bytes(x)); }

}  // namespace fusedopt
