// The CPU's limit for a sweep: the same bytes of the same tensors, with one addition each.

#include <cstdint>
#include <cstring>

namespace {

using Line = uint32_t __attribute__((vector_size(64)));

// Elements that fill whole cache lines at either width.
constexpr int64_t kBlock = 32;

struct Stream {
  char* start;
  int64_t element_bytes, written;
};

}  // namespace

// A piece is a number of elements, then `count` streams. `zero` must be 0; the compiler cannot know
// that, so it keeps every load and store, and the tensors keep their values.
extern "C" void move_bytes(const int64_t* pieces, int64_t piece_count, int count, uint32_t zero,
                           int prefetch_elements, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t index = 0; index < piece_count; ++index) {
    const int64_t* piece = pieces + index * (1 + 3 * count);
    Stream streams[8];
    std::memcpy(streams, piece + 1, count * sizeof(Stream));
    const int64_t size = piece[0];
    Line sum = {};
    for (int64_t first = 0; first + kBlock <= size; first += kBlock) {
      for (int i = 0; i < count; ++i) {
        const auto [start, bytes, written] = streams[i];
        for (int64_t offset = 0; offset < kBlock * bytes; offset += sizeof(Line)) {
          char* at = start + first * bytes + offset;
          if (prefetch_elements) __builtin_prefetch(at + prefetch_elements * bytes);
          Line line;
          std::memcpy(&line, at, sizeof line);
          sum |= line & zero;
          line += sum;
          if (written) std::memcpy(at, &line, sizeof line);
        }
      }
    }
    asm volatile("" : : "m"(sum));
  }
}
