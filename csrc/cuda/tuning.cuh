// The shapes of the CUDA kernels, each with its reason.
#pragma once

#include "core/table.h"

namespace fusedopt {

// The elements that each thread holds. Eight 16-bit values are the fewest that fill a 16-byte
// access.
constexpr int kWidth = 8;

// Each summation lane belongs to one thread, so it accumulates in a register.
constexpr int kThreads = kLanes / kWidth;

// A thread holds every operand of its eight elements at once. With four blocks on a multiprocessor,
// each thread has 128 registers, which most rules fit, and AdamW keeps 64 KB of loads in flight.
constexpr int kLeastBlocksPerMultiprocessor = 4;

// A kernel that holds five inputs beside the totals of a sum would spill, and so gets three blocks.
template <class Stage>
constexpr int kLeastSweepBlocks =
    Stage::kSums > 0 && Stage::kReads >= 0b11111 ? 3 : kLeastBlocksPerMultiprocessor;

// In a tile, a thread also holds the inputs and the totals of its columns. Three blocks on a
// multiprocessor leave it 168 registers for that.
constexpr int kLeastTileBlocksPerMultiprocessor = 3;

// A pass waits at a barrier after each instruction, and needs other blocks to fill those gaps.
// With four, the longest passes would spill from their 128 registers on some architectures.
constexpr int kLeastSlabBlocksPerMultiprocessor = 3;

// The elements that one block sweeps. A stage with sums needs a block to see a whole chunk. Other
// stages take shorter slices, which keep the GPU's accesses closer together, and leave fewer
// multiprocessors idle at the end of the kernel.
constexpr int kSliceElements = 2048;
// With 8-bit state, instructions limit the speed more than memory does. A longer slice spreads a
// block's set-up over more elements.
constexpr int kSliceOfCodes = 8192;
template <class Stage, bool kEightBit>
constexpr int kBlockElements = Stage::kSums > 0 ? kChunk
                               : kEightBit      ? kSliceOfCodes
                                                : kSliceElements;

// Partial results that a thread of a fold loads before it adds them.
constexpr int kLoadsAtOnce = 16;

// With a thread for each line, a tensor that has few lines with many partial results would leave
// the GPU idle. So if it has at most kFewLines lines, of at least kLongLine partial results, a
// whole block folds each line. Up to kLongLineBlocks blocks are launched for that purpose.
constexpr int kLongLine = 512, kFewLines = 64, kLongLineBlocks = 16;

// The packs that a thread loads before it computes. The gradient statistics have a single input, so
// one bf16 pack would keep only 20 KB in flight on a multiprocessor. By calculation, that barely
// covers an H100's memory latency.
constexpr int kPacksOfOneInput = 4;
// Likewise, one pack of AdamW with bf16 weights and 8-bit state keeps only 24 KB in flight, so such
// a stage loads two, unless the totals of a sum need those registers. On sm_120 alone, three rules
// then spill two registers. A choice by architecture is not possible, because all share one PTX.
constexpr int kPacksOfCodes = 2;
template <class Stage, bool kEightBit = false>
constexpr int kPacksInFlight = (Stage::kReads & (Stage::kReads - 1)) == 0 ? kPacksOfOneInput
                               : kEightBit && Stage::kSums == 0           ? kPacksOfCodes
                                                                          : 1;

// Words of the table that one launch carries. Kernel arguments may take 32,764 bytes.
constexpr int kTablePieceWords = 4088;

// Changed words that one launch carries. A launch takes longer as its arguments grow.
constexpr int kPatchWords = 640;

constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;

static_assert(kThreads == kFoldLanes, "one block size, and one across_block, serves every kernel");
static_assert(kTileColumns == kWarpSize * kWidth, "a warp spans a tile, and needs no barrier");

}  // namespace fusedopt
