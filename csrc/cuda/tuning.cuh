// The shapes of the CUDA kernels, each with its reason.
#pragma once

#include "core/table.h"

namespace fusedopt {

// Elements a thread: eight 16-bit values are the fewest that fill a 16-byte access.
constexpr int kWidth = 8;

// Each summation lane belongs to one thread, so it accumulates in a register.
constexpr int kThreads = kLanes / kWidth;

// A thread holds every operand of its eight elements at once. Four blocks a multiprocessor leave
// it 128 registers, in which no rule spills, and keep 64 KB of AdamW's loads in flight.
constexpr int kLeastBlocksPerMultiprocessor = 4;

// Some kernels would spill from 128 registers, and get three blocks: those that hold five inputs
// beside the totals of a sum, and on sm_120 those for 8-bit state.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
constexpr bool kCodesNeedMoreRegisters = true;
#else
constexpr bool kCodesNeedMoreRegisters = false;
#endif
template <class Stage, bool kEightBit>
constexpr int kLeastSweepBlocks =
    (Stage::kSums > 0 && Stage::kReads >= 0b11111) || (kEightBit && kCodesNeedMoreRegisters)
        ? 3
        : kLeastBlocksPerMultiprocessor;

// A tile's thread also holds the inputs and the totals of its columns: 168 registers.
constexpr int kLeastTileBlocksPerMultiprocessor = 3;

// A pass waits at a barrier after each instruction, and needs other blocks to fill those gaps.
// Before sm_90, the longest passes would spill from 128 registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kLeastSlabBlocksPerMultiprocessor = 3;
#else
constexpr int kLeastSlabBlocksPerMultiprocessor = 4;
#endif

// A chunk's sum needs one block to see all of it. Without sums, shorter blocks keep the GPU's
// accesses closer together, and leave less of it idle at the end.
constexpr int kSliceElements = 2048;
// With 8-bit state a block is short of instructions, and so must spread the cost of its start.
constexpr int kSliceOfCodes = 8192;
template <class Stage, bool kEightBit>
constexpr int kBlockElements = Stage::kSums > 0 ? kChunk
                               : kEightBit      ? kSliceOfCodes
                                                : kSliceElements;

// Partial results that a thread of a fold loads before it adds them.
constexpr int kLoadsAtOnce = 16;

// A thread for each line leaves the GPU idle if a tensor has a few lines with many partial results.
// Then each of its lines gets a block, from among at least kLongLineBlocks.
constexpr int kLongLine = 512, kFewLines = 64, kLongLineBlocks = 16;

// Packs that a thread loads before it computes. The gradient statistics have a single input, of
// which one bf16 pack keeps 20 KB in flight. By calculation that barely covers an H100's latency.
constexpr int kPacksOfOneInput = 4;
// Likewise, one pack of AdamW with bf16 weights and 8-bit state keeps only 24 KB in flight. A
// second would spill beside the totals of a sum, and for some rules on sm_120.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
constexpr int kPacksOfCodes = 1;
#else
constexpr int kPacksOfCodes = 2;
#endif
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
