// The CPU engine. Compiled once for each instruction set, as the engine FUSEDOPT_ENGINE.

#include "core/apply.h"
#include "cpu/engines.h"
#include "cpu/ieee_mode.h"
#include "generated/stages.h"

namespace fusedopt {
namespace {

// Threads take runs of this many chunks: long enough for the hardware prefetchers to gain speed,
// short enough to balance the load. A single run is not worth waking a thread for.
constexpr int kChunksPerRun = 8;

// Hardware prefetchers stop at every page boundary. A prefetch past a tensor's end is harmless.
constexpr int kPrefetchElements = 512;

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

// Adds neighbours until one is left. Each level is written behind the last, so that the compiler
// can vectorise it: `lanes` needs room for 2 * count values.
template <class T>
T pairwise_sum(T* lanes, int count) {
  for (; count > 1; lanes += count, count /= 2) {
    const T* __restrict level = lanes;
    T* __restrict next = lanes + count;
    for (int i = 0; i < count / 2; ++i) next[i] = level[2 * i] + level[2 * i + 1];
  }
  return lanes[0];
}

template <class T>
double folded(const T* values, int64_t count) {
  const int used = lanes_in_use(count, 1, kFoldLanes);
  double lanes[2 * kFoldLanes];
  for (int lane = 0; lane < used; ++lane) lanes[lane] = 0;
  for (int64_t i = 0; i < count; ++i) lanes[i % kFoldLanes] += values[i];
  return pairwise_sum(lanes, used);
}

template <class Stage>
FUSEDOPT_INLINE void sweep_chunk(const Frame& frame, Format format, int64_t chunk_number) {
  const Chunk<Stage> chunk(frame, chunk_number);
  const int packs = lanes_in_use(chunk.size(), kWidth, kLanes) / kWidth;
  Floats totals[kLanes / kWidth][Chunk<Stage>::kTerms];
  if (Stage::kSums > 0) std::memset(totals, 0, packs * sizeof totals[0]);

  int offset = 0;
  for (; offset + kWidth <= chunk.size(); offset += kWidth) {
    chunk.for_each_input(format, offset + kPrefetchElements,
                         [](void* at) { __builtin_prefetch(at); });
    chunk.visit(format, offset, kWidth, totals[offset % kLanes / kWidth]);
  }
  if (offset < chunk.size()) {
    chunk.visit(format, offset, chunk.size() - offset, totals[offset % kLanes / kWidth]);
  }

  for (int term = 0; term < Stage::kSums; ++term) {
    float lanes[2 * kLanes];
    for (int i = 0; i < packs; ++i) write(lanes + i * kWidth, kWidth, totals[i][term]);
    frame.partials_of(term)[chunk_number] = pairwise_sum(lanes, packs * kWidth);
  }
}

template <class Stage>
void sweep(const Frame& frame, Threads threads) {
  if (frame.verdict->skip) return;
#pragma omp parallel num_threads(threads) if (frame.chunks > kChunksPerRun)
  {
    const IeeeMode ieee_mode;
#pragma omp for schedule(dynamic, kChunksPerRun) nowait
    for (int64_t chunk = 0; chunk < frame.chunks; ++chunk) {
      if (is(frame.format, kAllFp32)) {
        sweep_chunk<Stage>(frame, kAllFp32, chunk);
      } else if (is(frame.format, kBf16WithMaster)) {
        sweep_chunk<Stage>(frame, kBf16WithMaster, chunk);
      } else {
        sweep_chunk<Stage>(frame, frame.format, chunk);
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
