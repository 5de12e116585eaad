// The CUDA kernels. Each launch serves the whole table, whatever the number and size of its
// tensors, and each block has kThreads threads. A skipped step is decided on the device: every
// kernel is launched, reads the verdict, and leaves.
#pragma once

#include "core/apply.h"
#include "cuda/reduce.cuh"

namespace fusedopt {

// A piece of the table, passed by value. A launch copies its arguments, and so does a graph
// capture, so no host buffer has to be pinned or kept alive.
struct Parcel {
  int64_t* destination;
  int count;
  int64_t words[kParcelWords];
};

static_assert(sizeof(Parcel) <= 32764, "too large for a kernel's arguments");

// A thread for each word.
__global__ void deliver_kernel(const __grid_constant__ Parcel parcel) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < parcel.count) parcel.destination[i] = parcel.words[i];
}

// A thread for each tensor.
template <class Stage>
__global__ void finish_kernel(const __grid_constant__ Frame frame) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < frame.rows && !frame.verdict->skip) finish_tensor<Stage>(frame, row);
}

// A block for each chunk.
template <class Stage>
__global__ void __launch_bounds__(kThreads, kLeastBlocksPerMultiprocessor)
    sweep_kernel(const __grid_constant__ Frame frame) {
  if (frame.verdict->skip) return;
  const Chunk<Stage> chunk(frame, frame.row_of_chunk(blockIdx.x), blockIdx.x);

  Floats totals[Chunk<Stage>::kTerms] = {};
  constexpr int kPacks = kPacksInFlight<Stage>;
  for (int first = threadIdx.x * kWidth; first < chunk.size(); first += kPacks * kLanes) {
    typename Chunk<Stage>::Fetched fetched[kPacks];
    const auto count = [&](int pack) { return min(kWidth, chunk.size() - first - pack * kLanes); };
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      fetched[pack] = chunk.fetch_inputs(frame.format, first + pack * kLanes, count(pack));
    }
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks && count(pack) > 0; ++pack) {
      chunk.update(frame.format, first + pack * kLanes, count(pack), fetched[pack], totals);
    }
  }

  FUSEDOPT_UNROLL
  for (int term = 0; term < Stage::kSums; ++term) {
    const float partial = block_sum(pairwise_sum<kWidth>(totals[term].lane));
    if (threadIdx.x == 0) frame.partials_of(term)[blockIdx.x] = partial;
  }
}

// A block for each tensor (x) and term (y).
__global__ void fold_kernel(const __grid_constant__ Frame frame, int first_sum) {
  if (frame.verdict->skip) return;
  const Row row = frame.row(blockIdx.x);
  const double sum = folded(frame.partials_of(blockIdx.y) + row[kFirstChunk], row.chunks());
  if (threadIdx.x == 0) frame.sum(first_sum + blockIdx.y, row) = sum;
}

// One block.
__global__ void judge_kernel(const __grid_constant__ Evidence evidence) {
  const double squares = folded(evidence.survey, evidence.positions);
  const double nonfinite = folded(evidence.survey + evidence.positions, evidence.positions);
  if (threadIdx.x == 0) pass_verdict(evidence, squares, nonfinite);
}

}  // namespace fusedopt
