// The CPU engine. Compiled once for each instruction set, as the engine FUSEDOPT_ENGINE.

#include <algorithm>

#include "core/grad_status.h"
#include "cpu/engines.h"
#include "cpu/ieee_mode.h"
#include "cpu/slab.h"
#include "cpu/walks.h"
#include "generated/stages.h"

namespace fusedopt {
namespace {

// Threads take chunks in runs. Runs of kLongestRun are 3% faster than runs of kShortestRun, but
// each thread needs about kRunsPerThread runs to balance the load. A table with no more work than
// one shortest run stays on the calling thread.
constexpr int64_t kShortestRun = 8, kLongestRun = 64, kRunsPerThread = 8;

// Whether the table has so little work that waking another thread could take longer than doing it.
bool is_small(const Frame& frame) {
  // Starting a chunk costs about as much as this many elements.
  constexpr int64_t kChunkOverhead = 64, kLimit = kShortestRun * (kChunk + kChunkOverhead);
  int64_t work = frame.chunks * kChunkOverhead;
  for (int64_t row = 0; row < frame.rows && work <= kLimit; ++row) work += frame.row(row)[kNumel];
  return work <= kLimit;
}

// Calls `visit(row, chunk)` for every chunk, tile or slab of the table, unless the step is skipped.
template <class Visit>
void for_each_chunk(const Frame& frame, Threads threads, Visit visit) {
  if (frame.status->skip) return;
  // This lambda has two calls. Inlining both would double the code of every sweep.
  const auto visit_from = [&](int64_t& row, int64_t chunk) __attribute__((noinline)) {
    while (frame.end_chunk(row) <= chunk) ++row;
    visit(row, chunk);
  };
  if (is_small(frame)) {
    const IeeeMode ieee_mode;
    for (int64_t row = 0, chunk = 0; chunk < frame.chunks; ++chunk) visit_from(row, chunk);
    return;
  }
  const int run =
      int(std::clamp(frame.chunks / (kRunsPerThread * threads), kShortestRun, kLongestRun));
#pragma omp parallel num_threads(threads)
  {
    const IeeeMode ieee_mode;
    int64_t row = 0;
#pragma omp for schedule(monotonic : dynamic, run) nowait
    for (int64_t chunk = 0; chunk < frame.chunks; ++chunk) visit_from(row, chunk);
  }
}

template <class Stage, bool kEightBit = false>
void sweep(const Frame& frame, Threads threads) {
  if constexpr (kHasEightBitKernel<Stage> && !kEightBit) {
    if (frame.format.state == Encoding::kEightBit) return sweep<Stage, true>(frame, threads);
  }
  for_each_chunk(frame, threads, [&](int64_t row, int64_t number) {
    if constexpr (Stage::kWalk == Walk::kTiles) {
      walk_strip<Stage, kEightBit>(frame, row, number);
    } else {
      walk_chunk<Stage, kEightBit>(frame, row, number);
    }
  });
}

template <class... Stage>
void slab_pass(const Frame& frame, SlabPass pass, Threads threads) {
  for_each_chunk(frame, threads, [&](int64_t row, int64_t number) {
    Buffers buffers;
    run_pass<Stage...>(frame, pass, row, number, buffers);
  });
}

template <class Stage>
void prologue(const Frame& frame, Threads) {
  if (frame.status->skip) return;
  const IeeeMode ieee_mode;
  for (int64_t row = 0; row < frame.rows; ++row) run_prologue<Stage>(frame, row);
}

void upload(HostWords host, int64_t* destination, Threads) {
  memcpy(destination, host.words, host.count * sizeof *destination);
}

void fold(const Frame& frame, Fold sums, Threads) {
  if (frame.status->skip) return;
  const IeeeMode ieee_mode;
  for (int term = 0; term < sums.count; ++term) {
    for (int64_t row_number = 0; row_number < frame.rows; ++row_number) {
      const Row row = frame.row(row_number);
      const float* partials = frame.partials_of(term) + row[kFirstChunk];
      const int64_t count = frame.end_chunk(row_number) - row[kFirstChunk];
      frame.sum(sums.first_sum + term, row) = folded(sums.peaks >> term & 1, partials, count);
    }
  }
}

void fold_lines(const Frame& frame, LineFold lines, Threads threads) {
  for_each_chunk(frame, threads, [&](int64_t row, int64_t number) {
    const Chunk chunk(frame.row(row), number);
    const auto fold_some = lines.is_peak ? fold_neighbours<true> : fold_neighbours<false>;
    for (int done = 0; done < chunk.size;) {
      done += fold_some(frame.row(row), lines, chunk.first + done, chunk.size - done);
    }
  });
}

void grad_status(const GradStatusInputs& inputs, Threads) {
  const IeeeMode ieee_mode;
  write_grad_status(inputs, folded(false, inputs.statistics, inputs.positions),
                    folded(false, inputs.statistics + inputs.positions, inputs.positions));
}

template <class... Stage>
constexpr StageKernels<Threads> kKernels[] = {{Stage::kId, prologue<Stage>, sweep<Stage>}...};

template <class... Stage>
constexpr SlabKernel<Threads> slab_kernel_of(List<Stage...>) {
  return {LastOf<Stage...>::kId, slab_pass<Stage...>};
}

template <class... Program>
constexpr SlabKernel<Threads> kSlabKernels[] = {slab_kernel_of(Program{})...};

template <class... Common, class... Rare>
constexpr List<Common..., Rare...> operator+(List<Common...>, List<Rare...>) {
  return {};
}

template <class... Stage, class... Program>
constexpr Engine<Threads> make_engine(List<Stage...>, List<Program...>) {
  return {kKernels<Stage...>, sizeof...(Stage), kSlabKernels<Program...>,
          sizeof...(Program), upload,           fold,
          fold_lines,         grad_status};
}

}  // namespace

// The engine is constant data, so loading the module runs no code from this file. Such code could
// use instructions that the CPU lacks.
constexpr Engine<Threads> FUSEDOPT_ENGINE =
    make_engine(Stages{} + RareStages{}, TiledPrograms{} + RareTiledPrograms{});

}  // namespace fusedopt
