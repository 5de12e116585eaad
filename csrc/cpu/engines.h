// The builds of engine.cpp, one for each instruction set.
#pragma once

#include "core/engine.h"

namespace fusedopt {

using Threads = int;

extern const Engine<Threads> portable_engine;
extern const Engine<Threads> avx2_engine;
extern const Engine<Threads> avx512_engine;

}  // namespace fusedopt
