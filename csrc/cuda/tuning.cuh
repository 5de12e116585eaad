// The shapes of the CUDA kernels, each with its reason.
#pragma once

#include "cuda/launch.h"

namespace fusedopt {

// A thread holds every operand of its eight elements at once. With four blocks on a multiprocessor,
// each thread has 128 registers, which most rules fit, and AdamW keeps 64 KB of loads in flight.
constexpr int kLeastBlocksPerMultiprocessor = 4;

// A kernel that holds six inputs, or five beside the totals of a sum, would spill. So it gets three
// blocks, whose many loads still keep enough bytes in flight.
template <class Stage>
constexpr int kLeastElementwiseBlocks =
    Stage::kReads >= (Stage::kSums > 0 ? 0b11111 : 0b111111) ? 3 : kLeastBlocksPerMultiprocessor;

// In a tile, a thread also holds the inputs and the totals of its columns. Three blocks on a
// multiprocessor leave it 168 registers for that.
constexpr int kLeastTileBlocksPerMultiprocessor = 3;

// A pass waits at a barrier after each instruction, and needs other blocks to fill those gaps.
// With four, the longest passes would spill from their 128 registers on some architectures.
constexpr int kLeastSlabBlocksPerMultiprocessor = 3;

// Partial results that a thread of a reduction loads before it adds them.
constexpr int kLoadsAtOnce = 16;

// With a thread for each line, a tensor that has few lines with many partial results would leave
// the GPU idle. So if it has at most kFewLines lines, of at least kLongLine partial results, a
// whole block folds each line.
constexpr int kLongLine = 512, kFewLines = 64;

// The packs that a thread loads before it computes. The gradient statistics have a single input, so
// one bf16 pack would keep only 20 KB in flight on a multiprocessor. By calculation, that barely
// covers an H100's memory latency.
constexpr int kPacksOfOneInput = 4;
template <class Stage>
constexpr int kPacksInFlight = (Stage::kReads & (Stage::kReads - 1)) == 0 ? kPacksOfOneInput : 1;

// Likewise, one pack of AdamW with bf16 weights and 8-bit state keeps only 24 KB in flight, so its
// loop over regular packs loads two. Any further input, or a sum, needs those registers instead.
constexpr int kPacksOfCodes = 2;
template <class Stage, class Storage>
constexpr int kRegularPacksInFlight = Storage::kIsSmallest && Stage::kSums == 0 &&
                                              Stage::kReads <= 0b1111 && kPacksInFlight<Stage> == 1
                                          ? kPacksOfCodes
                                          : kPacksInFlight<Stage>;

}  // namespace fusedopt
