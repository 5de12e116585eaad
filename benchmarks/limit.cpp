// The CPU's limit for a sweep: the same bytes of the same tensors, with one operation on each.
//
// Compiled for each sweep, with STREAMS as a list of {bytes an element, written}, and PREFETCH as
// a distance in elements or 0.

#include <cstdint>
#include <cstring>
#include <iterator>

namespace {

#ifdef __AVX512F__
using Vector = uint32_t __attribute__((vector_size(64)));
#else
using Vector = uint32_t __attribute__((vector_size(32)));
#endif

constexpr struct {
  int element_bytes;
  bool written;
} kStreams[] = {STREAMS};
constexpr int kCount = std::size(kStreams);

// Elements that fill whole cache lines at every width.
constexpr int kBlock = 64, kLine = 64;

struct Piece {
  int64_t size;
  char* starts[kCount];
};

}  // namespace

// `zero` must be 0. The compiler cannot know that, so it keeps every load and store, and the
// tensors keep their values.
extern "C" void move_bytes(const Piece* pieces, int64_t count, uint32_t zero, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t index = 0; index < count; ++index) {
    const Piece piece = pieces[index];
    Vector seen = {};
    for (int64_t first = 0; first + kBlock <= piece.size; first += kBlock) {
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) {
        const int bytes = kStreams[i].element_bytes;
#pragma GCC unroll 16
        for (int offset = 0; offset < kBlock * bytes; offset += sizeof(Vector)) {
          char* at = piece.starts[i] + first * bytes + offset;
          if (PREFETCH && offset % kLine == 0) __builtin_prefetch(at + PREFETCH * bytes);
          Vector vector;
          std::memcpy(&vector, at, sizeof vector);
          vector += zero;
          if (kStreams[i].written) {
            std::memcpy(at, &vector, sizeof vector);
          } else {
            seen ^= vector;
          }
        }
      }
    }
    const Vector kept = seen;
    asm volatile("" : : "m"(kept));
  }
}
