// The CPU engine. Compiled once for each instruction set, as the engine FUSEDOPT_ENGINE.

#include <algorithm>

#include "core/apply.h"
#include "cpu/engines.h"
#include "cpu/ieee_mode.h"
#include "generated/stages.h"

namespace fusedopt {
namespace {

// Threads take runs of chunks: as long as still leaves each thread several, to balance the load.
// The shortest run is not worth waking a thread for, and the longest gains 3% on it.
constexpr int64_t kShortestRun = 8, kLongestRun = 64, kRunsPerThread = 8;

// Arithmetic fills the window in which a core looks for loads. Further ahead than this, prefetches
// compete with the hardware's own.
constexpr int kPrefetchElements = 128;

// The two common formats get loops of their own, with every choice of format compiled away.
constexpr Format kAllFp32{Encoding::kFp32, Encoding::kFp32, Encoding::kFp32, Master::kNone};
constexpr Format kBf16WithMaster{Encoding::kBf16, Encoding::kBf16, Encoding::kFp32, Master::kCopy};

bool is(Format a, Format b) {
  return a.param == b.param && a.grad == b.grad && a.state == b.state && a.master == b.master;
}

// The lanes that `count` values reach, as a power of two. The others hold +0, which no sum notices.
int lanes_in_use(int64_t count, int least, int most) {
  int lanes = least;
  while (lanes < most && lanes < count) lanes *= 2;
  return lanes;
}

// Adds neighbours until one is left.
template <class T>
T pairwise_sum(T* lanes, int count) {
  for (; count > 1; count /= 2) {
    for (int i = 0; i < count / 2; ++i) lanes[i] = lanes[2 * i] + lanes[2 * i + 1];
  }
  return lanes[0];
}

// The same over the lanes of `count` packs.
float pairwise_sum(Floats* packs, int count) {
  for (; count > 1; count /= 2) {
    for (int i = 0; i < count / 2; ++i) packs[i] = add_neighbours(packs[2 * i], packs[2 * i + 1]);
  }
  for (int lanes = kWidth; lanes > 1; lanes /= 2) packs[0] = add_neighbours(packs[0], packs[0]);
  return packs[0][0];
}

template <class T>
double folded(const T* values, int64_t count) {
  const int used = lanes_in_use(count, 1, kFoldLanes);
  double lanes[kFoldLanes];
  for (int lane = 0; lane < used; ++lane) lanes[lane] = 0;
  for (int64_t i = 0; i < count; ++i) lanes[i % kFoldLanes] += values[i];
  return pairwise_sum(lanes, used);
}

template <class Stage>
FUSEDOPT_INLINE void sweep_chunk(const Frame& frame, Format format, int64_t row,
                                 int64_t chunk_number) {
  const Chunk<Stage> chunk(frame, row, chunk_number);
  const int packs = lanes_in_use(chunk.size(), kWidth, kLanes) / kWidth;
  Floats totals[kLanes / kWidth][Chunk<Stage>::kTerms];
  if (Stage::kSums > 0) std::memset(totals, 0, packs * sizeof totals[0]);

  const auto visit = [&](int offset, int count, Floats* own_totals) __attribute__((always_inline)) {
    chunk.update(format, offset, count, chunk.fetch_inputs(format, offset, count), own_totals);
  };
  const int whole = chunk.size() / kWidth * kWidth;
  for (int first = 0; first < whole; first += kLanes) {
    const int count = (whole - first < kLanes ? whole - first : kLanes) / kWidth;
    for (int i = 0; i < count; ++i) {
      chunk.prefetch_inputs(format, first + i * kWidth + kPrefetchElements);
      visit(first + i * kWidth, kWidth, totals[i]);
    }
  }
  if (whole < chunk.size()) visit(whole, chunk.size() - whole, totals[whole % kLanes / kWidth]);

  for (int term = 0; term < Stage::kSums; ++term) {
    Floats lanes[kLanes / kWidth];
    lanes[0] = totals[0][term];
    for (int i = 1; i < packs; ++i) lanes[i] = totals[i][term];
    frame.partials_of(term)[chunk_number] = pairwise_sum(lanes, packs);
  }
}

template <class Stage>
void sweep(const Frame& frame, Threads threads) {
  if (frame.verdict->skip) return;
  const int run =
      int(std::clamp(frame.chunks / (kRunsPerThread * threads), kShortestRun, kLongestRun));
#pragma omp parallel num_threads(threads) if (frame.chunks > kShortestRun)
  {
    const IeeeMode ieee_mode;
    int64_t row = 0;
#pragma omp for schedule(monotonic : dynamic, run) nowait
    for (int64_t chunk = 0; chunk < frame.chunks; ++chunk) {
      while (row + 1 < frame.rows && frame.row(row + 1)[kFirstChunk] <= chunk) ++row;
      if (is(frame.format, kAllFp32)) {
        sweep_chunk<Stage>(frame, kAllFp32, row, chunk);
      } else if (is(frame.format, kBf16WithMaster)) {
        sweep_chunk<Stage>(frame, kBf16WithMaster, row, chunk);
      } else {
        sweep_chunk<Stage>(frame, frame.format, row, chunk);
      }
    }
  }
}

template <class Stage>
void finish(const Frame& frame, Threads) {
  if (frame.verdict->skip) return;
  const IeeeMode ieee_mode;
  for (int64_t row = 0; row < frame.rows; ++row) finish_tensor<Stage>(frame, row);
}

void fold(const Frame& frame, int first_sum, int terms, Threads) {
  if (frame.verdict->skip) return;
  const IeeeMode ieee_mode;
  for (int term = 0; term < terms; ++term) {
    for (int64_t row_number = 0; row_number < frame.rows; ++row_number) {
      const Row row = frame.row(row_number);
      frame.sum(first_sum + term, row) =
          folded(frame.partials_of(term) + row[kFirstChunk], row.chunks());
    }
  }
}

void judge(const Evidence& evidence, Threads) {
  const IeeeMode ieee_mode;
  pass_verdict(evidence, folded(evidence.survey, evidence.positions),
               folded(evidence.survey + evidence.positions, evidence.positions));
}

template <class... Stage>
constexpr StageKernels<Threads> kKernels[] = {{Stage::kId, finish<Stage>, sweep<Stage>}...};

template <class... Stage>
constexpr Engine<Threads> make_engine(StageList<Stage...>) {
  return {kKernels<Stage...>, sizeof...(Stage), fold, judge};
}

}  // namespace

// Constant data: no code of this file runs until its engine has been chosen.
constexpr Engine<Threads> FUSEDOPT_ENGINE = make_engine(Stages{});

}  // namespace fusedopt
