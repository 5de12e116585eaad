// The CUDA kernels that are the same for every program. They are a library of their own.
#pragma once

#include "core/grad_status.h"
#include "cuda/reduce.cuh"

namespace fusedopt {

// A thread for each word.
extern "C" __global__ void fusedopt_upload(const __grid_constant__ TablePiece piece) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < piece.count) piece.destination[i] = piece.words[i];
}

// A thread for each word.
extern "C" __global__ void fusedopt_patch(const __grid_constant__ TablePatch patch) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < patch.count) patch.destination[patch.indices[i]] = patch.words[i];
}

// A block for each tensor (x) and term (y).
extern "C" __global__ void fusedopt_fold(const __grid_constant__ Frame frame, Fold fold) {
  if (frame.status->skip) return;
  const Row row = frame.row(blockIdx.x);
  const float* partials = frame.partials_of(blockIdx.y) + row[kFirstChunk];
  const int64_t count = frame.end_chunk(blockIdx.x) - row[kFirstChunk];
  const double result = folded(fold.peaks >> blockIdx.y & 1, partials, count);
  if (threadIdx.x == 0) frame.sum(fold.first_sum + blockIdx.y, row) = result;
}

// Folds each line's partial results. Each chunk of lines (x) has several blocks (y). A line
// normally gets one thread, but a whole block if the tensor has only a few, long lines.
extern "C" __global__ void fusedopt_fold_lines(const __grid_constant__ Frame frame, LineFold fold) {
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
extern "C" __global__ void fusedopt_grad_status(const __grid_constant__ GradStatusInputs inputs) {
  const double squares = folded(false, inputs.statistics, inputs.positions);
  const double nonfinite = folded(false, inputs.statistics + inputs.positions, inputs.positions);
  if (threadIdx.x == 0) write_grad_status(inputs, squares, nonfinite);
}

}  // namespace fusedopt
