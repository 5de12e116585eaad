// What the launcher and the kernels must agree on: the shape of a block, and the arguments that
// core/table.h does not define.
#pragma once

#include "core/table.h"

namespace fusedopt {

// The elements that each thread holds. Eight 16-bit values are the fewest that fill a 16-byte
// access.
constexpr int kWidth = 8;

// Each summation lane belongs to one thread, so it accumulates in a register.
constexpr int kThreads = kLanes / kWidth;

constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;

static_assert(kThreads == kFoldLanes, "one block size, and one across_block, serves every kernel");
static_assert(kTileColumns == kWarpSize * kWidth, "a warp spans a tile, and needs no barrier");

// The floats of one slab buffer in shared memory, with a word of padding after every 32.
constexpr int kPaddedSlab = kSlab + kSlab / kWarpSize;

// An elementwise kernel cuts each chunk into `count` slices of `length` elements, and gives each
// slice a block.
struct Slices {
  unsigned count;
  int length;
};

// A piece of the table, passed by value. A launch copies its arguments, and so does a graph
// capture, so no host buffer has to be pinned or kept alive.
struct TablePiece {
  static constexpr int kWords = 4088;

  int64_t* destination;
  int count;
  int64_t words[kWords];
};

static_assert(sizeof(TablePiece) <= 32764, "too large for a kernel's arguments");

}  // namespace fusedopt
