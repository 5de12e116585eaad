// A program's CUDA kernels. Each launch serves the whole table, whatever the number and size of its
// tensors, and each block has kThreads threads. A skipped step is decided on the device: every
// kernel is launched, reads the status, and leaves.
#pragma once

#include "core/apply.h"
#include "core/formats.h"
#include "core/tile.h"
#include "cuda/blocks.cuh"
#include "cuda/reduce.cuh"
#include "cuda/slab.cuh"

namespace fusedopt {

// A thread for each tensor.
template <class Stage>
FUSEDOPT_INLINE void for_each_tensor(const KernelArgs& args) {
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row < args.rows && !args.status->skip) run_per_tensor<Stage>(args, row);
}

// Runs the stage on this thread's packs of `chunk`, and adds their terms to `totals`. With
// kIsRegular, the caller promises what `Span::is_regular` means for every pack.
template <bool kIsRegular, int kPacks, class Stage, bool kEightBit>
FUSEDOPT_INLINE void walk_packs(const Tensor<Stage, kEightBit>& tensor, Format format, Chunk chunk,
                                bool has_short_blocks, Floats* totals) {
  Packs<Stage::kSums> terms;
  // Storing 8-bit state shuffles across the whole warp, so a thread must stay in the loop for as
  // long as the first thread of its warp has elements.
  const int end = chunk.size + (kEightBit && !kIsRegular ? threadIdx.x % kWarpSize * kWidth : 0);
  for (int first = threadIdx.x * kWidth; first < end; first += kPacks * kLanes) {
    const auto span = [&](int pack) {
      const int offset = first + pack * kLanes, count = min(kWidth, chunk.size - offset);
      if (kIsRegular) return Span{chunk.first + offset, kWidth, true};
      return Span{chunk.first + offset, kEightBit && count < 0 ? 0 : count};
    };
    typename Tensor<Stage, kEightBit>::Fetched fetched[kPacks];
    Blocks<Stage, kEightBit> blocks[kPacks];
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      fetched[pack] = tensor.fetch_inputs(format, span(pack));
      blocks[pack].fetch(tensor, span(pack), has_short_blocks);
    }
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks && (kIsRegular || first + pack * kLanes < end); ++pack) {
      tensor.update(format, span(pack), fetched[pack], nullptr, terms, blocks[pack]);
      FUSEDOPT_UNROLL
      for (int i = 0; i < Stage::kSums; ++i)
        totals[i] = combine(is_peak<Stage>(i), totals[i], terms[i]);
    }
  }
}

// Walks over elements, or over the values of lines. Each chunk is divided among neighbouring
// blocks, but a stage with sums has one block for each chunk.
template <class Stage, class Storage, bool kEightBit>
FUSEDOPT_INLINE void walk_slice(const KernelArgs& args, Slices slices) {
  if (args.status->skip) return;
  const unsigned number = blockIdx.x / slices.count;
  const int64_t row = args.row_of_chunk(number);
  const Tensor<Stage, kEightBit> tensor(args, row);
  const Chunk chunk = Chunk(args.row(row), number).slice(blockIdx.x % slices.count, slices.length);
  const Format format = format_of<Stage, Storage>(args);

  // Nearly every slice of a large model is regular. A second loop for those would double the time
  // to compile the kernel for any format, so only a fixed format has one. It leaves out short
  // blocks, so that it need not test for them.
  constexpr bool kHasRegularLoop = Storage::kIsFixed && Stage::kWalk == Walk::kElements;
  constexpr int kPacks = kRegularPacksInFlight<Stage, Storage>;
  Packs<Stage::kSums> totals = {};
  const bool is_short = kEightBit && args.has_short_blocks;
  if (kHasRegularLoop && !is_short && chunk.size % (kPacks * kLanes) == 0 &&
      tensor.is_regular(format)) {
    walk_packs<kHasRegularLoop, kPacks>(tensor, format, chunk, false, totals);
  } else {
    walk_packs<false, kPacksInFlight<Stage>>(tensor, format, chunk, is_short, totals);
  }

  FUSEDOPT_UNROLL
  for (int i = 0; i < Stage::kSums; ++i) {
    const float partial =
        across_block(is_peak<Stage>(i), across_pack(is_peak<Stage>(i), totals[i]));
    if (threadIdx.x == 0) args.partials_of(i)[number] = partial;
  }
}

// A warp for each tile. Each thread takes its own eight columns from the top down.
template <class Stage, class Storage, bool kEightBit>
FUSEDOPT_INLINE void walk_tile(const KernelArgs& args) {
  const int64_t number = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (number >= args.chunks || args.status->skip) return;
  const int64_t row = args.row_of_chunk(number);
  const Tensor<Stage, kEightBit> tensor(args, row);
  const Tile<Stage> tile(args.row(row), number);
  const Format format = Storage::of(args);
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
      fetched[pack] = tensor.fetch_inputs(format, tile.span(y + pack, x));
      blocks[pack].fetch(tensor, tile.span(y + pack, x), args.has_short_blocks);
    }
    FUSEDOPT_UNROLL
    for (int pack = 0; pack < kPacks && y + pack < tile.height(); ++pack) {
      tile.load_row_inputs(y + pack, lines);
      tensor.update(format, tile.span(y + pack, x), fetched[pack], lines, terms, blocks[pack]);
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
      if (x == 0) args.partials_of(i)[number] = partial;
    } else if (!tile.is_row_term(i)) {
      tile.store_column_partials(i, x, totals[i]);
    }
  }
}

template <class Stage>
constexpr int kLeastBlocks = Stage::kWalk == Walk::kTiles ? kLeastTileBlocksPerMultiprocessor
                                                          : kLeastElementwiseBlocks<Stage>;

template <class Stage, class Storage>
FUSEDOPT_INLINE void elementwise(List<Storage>, const KernelArgs& args, Slices slices) {
  if constexpr (Stage::kWalk == Walk::kTiles) {
    walk_tile<Stage, Storage, kTakesCodes<Stage, Storage>>(args);
  } else {
    walk_slice<Stage, Storage, kTakesCodes<Stage, Storage>>(args, slices);
  }
}

extern __shared__ float dynamic_shared_memory[];

// A block for each slab. 8-bit state never runs in slabs.
template <class... Stage, class Storage>
FUSEDOPT_INLINE void walk_slab(List<Storage>, const KernelArgs& args, SlabPass pass) {
  if (Storage::kEightBit || args.status->skip) return;
  Buffers<Storage> buffers(dynamic_shared_memory, pass.buffers);
  run_pass<Stage...>(args, pass, args.row_of_chunk(blockIdx.x), blockIdx.x, buffers);
}

}  // namespace fusedopt
