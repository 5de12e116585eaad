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

// A block for each tensor (x) and term (y).
extern "C" __global__ void fusedopt_reduce(const __grid_constant__ KernelArgs args,
                                           Reduction reduction) {
  if (args.status->skip) return;
  const Row row = args.row(blockIdx.x);
  const float* partials = args.partials_of(blockIdx.y) + row[kFirstChunk];
  const int64_t count = args.end_chunk(blockIdx.x) - row[kFirstChunk];
  const double result = folded(reduction.peaks >> blockIdx.y & 1, partials, count);
  if (threadIdx.x == 0) args.sum(reduction.first_sum + blockIdx.y, row) = result;
}

// Folds each line's partial results. Each chunk of lines (x) has several blocks (y). A line
// normally gets one thread, but a whole block if the tensor has only a few, long lines.
extern "C" __global__ void fusedopt_reduce_lines(const __grid_constant__ KernelArgs args,
                                                 LineReduction reduction) {
  if (args.status->skip) return;
  const Row row = args.row(args.row_of_chunk(blockIdx.x));
  const Chunk chunk(row, blockIdx.x);
  if (row[kNumel] <= kFewLines && LinePartials(row, reduction, 0).count() >= kLongLine) {
    for (int line = blockIdx.y; line < chunk.size; line += gridDim.y) {
      const LinePartials partials(row, reduction, line);
      const float result = folded_long_line(reduction.is_peak, partials);
      if (threadIdx.x == 0) partials.store_result(result);
    }
  } else if (const int offset = blockIdx.y * kThreads + threadIdx.x; offset < chunk.size) {
    const LinePartials partials(row, reduction, chunk.first + offset);
    partials.store_result(partials.in_sequence(reduction.is_peak));
  }
}

// This runs as a single block.
extern "C" __global__ void fusedopt_grad_status(const __grid_constant__ GradStatusInputs inputs) {
  const double squares = folded(false, inputs.statistics, inputs.param_count);
  const double nonfinite =
      folded(false, inputs.statistics + inputs.param_count, inputs.param_count);
  if (threadIdx.x == 0) write_grad_status(inputs, squares, nonfinite);
}

}  // namespace fusedopt
