// Generated from fusedopt.backends.tables.layout. Do not edit.
#pragma once

#include "core/basics.h"

namespace fusedopt {

constexpr const char* kLayoutDigest = "a30c200477e1";

constexpr int kChunk = 8192;
constexpr int kLanes = 1024;
constexpr int kFoldLanes = 128;
constexpr int kTileRows = 64;
constexpr int kTileColumns = 256;
constexpr int kSlab = 1024;
constexpr int kSlabBuffers = 10;
constexpr int kLinesWords = 4;
constexpr int kSkipByte = 4;
constexpr int kStatusBytes = 8;
constexpr int kSpikeWindow = 128;
constexpr int kLeastNorms = 64;
constexpr int kBlockStride = 1094691241;
constexpr int kUpwardShift = 6;
constexpr int kStepStride = 1640531527;
constexpr int kBlock = 32;
constexpr int kShortBlock = 8;
constexpr int kSignedDropped = 18;
constexpr int kSquaresDropped = 19;
constexpr int kMagnitudesDropped = 18;
constexpr int kSignedOctaves = 3;
constexpr int kSquaresOctaves = 15;
constexpr int kMagnitudesOctaves = 7;
constexpr int kSignedHeadroom = 1310719;
constexpr int kSquaresHeadroom = 524287;
constexpr int kMagnitudesHeadroom = 262143;

enum Column {
  kNumel = 0,
  kFirstChunk = 1,
  kOptions = 2,
  kParamIndex = 3,
  kNumbering = 4,
  kStep = 6,
  kMaster = 7,
  kParam = 8,
  kGrad = 9,
  kState = 10,
};

enum class Encoding : int {
  kFp32 = 0,
  kBf16 = 1,
  kFp16 = 2,
  kBf16Stochastic = 3,
  kFp16Stochastic = 4,
  kFp64 = 5,
  kSigned = 6,
  kSquares = 7,
  kMagnitudes = 8,
  kEightBit = 9,
};

enum class Master : int {
  kNone = 0,
  kCopy = 1,
  kSplit = 2,
};

enum class Opcode : int {
  kRun = 0,
  kLoad = 1,
  kStore = 2,
  kGather = 3,
  kSpread = 4,
  kReduce = 5,
  kAccumulate = 6,
};

enum class Per : int {
  kElement = 0,
  kRow = 1,
  kColumn = 2,
  kTile = 3,
  kSlab = 4,
  kChunk = 5,
};

enum class When : int {
  kAlways = 0,
  kTaken = 1,
  kSkipped = 2,
};

enum class History : int {
  kSkipped = 0,
  kInARow = 1,
  kNormsSeen = 2,
  kWindow = 3,
};

struct KernelOffsets {
  int64_t table;
  int64_t rows;
  int64_t width;
  int64_t chunks;
  int64_t longest_chunk;
  int64_t param;
  int64_t grad;
  int64_t state;
  int64_t master;
  int64_t block;
  int64_t options;
  int64_t coefficients;
  int64_t partials;
  int64_t sums;
  int64_t param_count;
  int64_t grad_squares;
  int64_t when;
};

struct SlabInstruction {
  int64_t opcode;
  int64_t per;
  int64_t sources;
  int64_t targets;
  int64_t operand;
  int64_t is_peak;
  int64_t coefficients;
};

}  // namespace fusedopt
