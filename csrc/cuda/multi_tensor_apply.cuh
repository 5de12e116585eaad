// The CUDA kernels. Each launch serves the whole table, whatever the number and size of its
// tensors, and each block has kThreads threads. A skipped step is decided on the device: every
// kernel is launched, reads the status, and leaves.
#pragma once

#include "core/apply.h"
#include "core/grad_status.h"
#include "core/tile.h"
#include "cuda/blocks.cuh"
#include "cuda/reduce.cuh"
#include "cuda/slab.cuh"

namespace fusedopt {

// A piece of the table, passed by value. A launch copies its arguments, and so does a graph
// capture, so no host buffer has to be pinned or kept alive.
struct TablePiece {
  int64_t* destination;
  int count;
  int64_t words[kTablePieceWords];
};

static_assert(sizeof(TablePiece) <= 32764, "too large for a kernel's arguments");

// A thread for each word.
__global__ void upload_kernel(const __grid_constant__ TablePiece piece) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < piece.count) piece.destination[i] = piece.words[i];
}

// The words in which the tables differ from those of the last step.
struct TablePatch {
  int64_t* destination;
  int count;
  int indices[kPatchWords];
  int64_t words[kPatchWords];
};

// A thread for each word.
__global__ void patch_kernel(const __grid_constant__ TablePatch patch) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < patch.count) patch.destination[patch.indices[i]] = patch.words[i];
}

// A thread for each tensor.
template <class Stage>
__global__ void prologue_kernel(const __grid_constant__ Frame frame) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < frame.rows && !frame.status->skip) run_prologue<Stage>(frame, row);
}

// Sweeps over elements, or over the values of lines. Each chunk is divided among `slices`
// neighbouring blocks. A stage with sums has one block for each chunk.
template <class Stage, bool kEightBit = false>
__global__ void __launch_bounds__(kThreads, kLeastSweepBlocks<Stage>)
    sweep_kernel(const __grid_constant__ Frame frame, unsigned slices) {
  if (frame.status->skip) return;
  const unsigned number = blockIdx.x / slices;
  const int64_t row = frame.row_of_chunk(number);
  const Tensor<Stage, kEightBit> tensor(frame, row);
  const Chunk chunk =
      Chunk(frame.row(row), number).slice(blockIdx.x % slices, kBlockElements<Stage, kEightBit>);
  const Format format = Stage::kWalk == Walk::kLines ? Format{} : frame.format;

  Packs<Stage::kSums> totals = {}, terms;
  constexpr int kPacks = kPacksInFlight<Stage, kEightBit>;
  // Storing 8-bit state shuffles across the whole warp, so a thread must stay in the loop for as
  // long as the first thread of its warp has elements.
  const int end = chunk.size + (kEightBit ? threadIdx.x % kWarpSize * kWidth : 0);
  for (int first = threadIdx.x * kWidth; first < end; first += kPacks * kLanes) {
    const auto span = [&](int pack) {
      const int offset = first + pack * kLanes, count = min(kWidth, chunk.size - offset);
      return Span{chunk.first + offset, kEightBit && count < 0 ? 0 : count};
    };
    typename Tensor<Stage, kEightBit>::Fetched fetched[kPacks];
    Blocks<Stage, kEightBit> blocks[kPacks];
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      fetched[pack] = tensor.fetch_inputs(format, span(pack));
      blocks[pack].fetch(tensor, span(pack));
    }
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks && first + pack * kLanes < end; ++pack) {
      tensor.update(format, span(pack), fetched[pack], nullptr, terms, blocks[pack]);
      FUSEDOPT_UNROLL
      for (int i = 0; i < Stage::kSums; ++i)
        totals[i] = combine(is_peak<Stage>(i), totals[i], terms[i]);
    }
  }

  FUSEDOPT_UNROLL
  for (int i = 0; i < Stage::kSums; ++i) {
    const float partial =
        across_block(is_peak<Stage>(i), across_pack(is_peak<Stage>(i), totals[i]));
    if (threadIdx.x == 0) frame.partials_of(i)[number] = partial;
  }
}

// A warp for each tile. Each thread takes its own eight columns from the top down.
template <class Stage, bool kEightBit = false>
__global__ void __launch_bounds__(kThreads, kLeastTileBlocksPerMultiprocessor)
    tile_kernel(const __grid_constant__ Frame frame) {
  const int64_t number = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (number >= frame.chunks || frame.status->skip) return;
  const int64_t row = frame.row_of_chunk(number);
  const Tensor<Stage, kEightBit> tensor(frame, row);
  const Tile<Stage> tile(frame.row(row), number);
  const int x = threadIdx.x % kWarpSize * kWidth;
  const auto across_tile = [](int term, Floats values) {
    return across_warp(is_peak<Stage>(term), across_pack(is_peak<Stage>(term), values));
  };

  Packs<Stage::kLineInputs> lines = {};
  Packs<Stage::kTerms> totals = {}, terms;
  tile.load_column_inputs(x, lines);
  constexpr int kPacks = kPacksInFlight<Stage>;
  for (int y = 0; y < tile.height(); y += kPacks) {
    typename Tensor<Stage, kEightBit>::Fetched fetched[kPacks];
    Blocks<Stage, kEightBit> blocks[kPacks];
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      fetched[pack] = tensor.fetch_inputs(frame.format, tile.span(y + pack, x));
      blocks[pack].fetch(tensor, tile.span(y + pack, x));
    }
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks && y + pack < tile.height(); ++pack) {
      tile.load_row_inputs(y + pack, lines);
      tensor.update(frame.format, tile.span(y + pack, x), fetched[pack], lines, terms,
                    blocks[pack]);
      FUSEDOPT_UNROLL
      for (int i = 0; i < Stage::kTerms; ++i) {
        if (tile.is_row_term(i)) {
          const float partial = across_tile(i, terms[i]);
          if (x == 0) tile.store_row_partial(i, y + pack, 0, partial);
        } else {
          totals[i] = combine(is_peak<Stage>(i), totals[i], terms[i]);
        }
      }
    }
  }

  FUSEDOPT_UNROLL
  for (int i = 0; i < Stage::kTerms; ++i) {
    if (i < Stage::kSums) {
      const float partial = across_tile(i, totals[i]);
      if (x == 0) frame.partials_of(i)[number] = partial;
    } else if (!tile.is_row_term(i)) {
      tile.store_column_partials(i, x, totals[i]);
    }
  }
}

extern __shared__ float dynamic_shared_memory[];

// A block for each slab.
template <class... Stage>
__global__ void __launch_bounds__(kThreads, kLeastSlabBlocksPerMultiprocessor)
    slab_kernel(const __grid_constant__ Frame frame, SlabPass pass) {
  if (frame.status->skip) return;
  Buffers buffers(dynamic_shared_memory, pass.buffers);
  run_pass<Stage...>(frame, pass, frame.row_of_chunk(blockIdx.x), blockIdx.x, buffers);
}

// A block for each tensor (x) and term (y).
__global__ void fold_kernel(const __grid_constant__ Frame frame, Fold fold) {
  if (frame.status->skip) return;
  const Row row = frame.row(blockIdx.x);
  const float* partials = frame.partials_of(blockIdx.y) + row[kFirstChunk];
  const int64_t count = frame.end_chunk(blockIdx.x) - row[kFirstChunk];
  const double result = folded(fold.peaks >> blockIdx.y & 1, partials, count);
  if (threadIdx.x == 0) frame.sum(fold.first_sum + blockIdx.y, row) = result;
}

// Folds each line's partial results. Each chunk of lines (x) has several blocks (y). A line
// normally gets one thread, but a whole block if the tensor has only a few, long lines.
__global__ void fold_lines_kernel(const __grid_constant__ Frame frame, LineFold fold) {
  if (frame.status->skip) return;
  const Row row = frame.row(frame.row_of_chunk(blockIdx.x));
  const Chunk chunk(row, blockIdx.x);
  if (row[kNumel] <= kFewLines && LinePartials(row, fold, 0).count() >= kLongLine) {
    for (int line = blockIdx.y; line < chunk.size; line += gridDim.y) {
      const LinePartials partials(row, fold, line);
      const float result = folded_long_line(fold.is_peak, partials);
      if (threadIdx.x == 0) partials.store_result(result);
    }
  } else if (const int offset = blockIdx.y * kThreads + threadIdx.x; offset < chunk.size) {
    const LinePartials partials(row, fold, chunk.first + offset);
    partials.store_result(partials.in_sequence(fold.is_peak));
  }
}

// This runs as a single block.
__global__ void grad_status_kernel(const __grid_constant__ GradStatusInputs inputs) {
  const double squares = folded(false, inputs.statistics, inputs.positions);
  const double nonfinite = folded(false, inputs.statistics + inputs.positions, inputs.positions);
  if (threadIdx.x == 0) write_grad_status(inputs, squares, nonfinite);
}

}  // namespace fusedopt
