// What the rest of the runtime must know of stream capture. The caller holds the simulator's lock.
#pragma once

#include "scheduler.h"

namespace gpusim {

// A point within a capture, which an event holds in place of a milestone.
struct CapturedPoint {
  // Zero if the stream was not being captured.
  uint64_t capture_id = 0;
  Predecessors predecessors;
};

CapturedPoint captured_point(Stream* stream);

// Adds `work` to the graph that `stream` is being captured into.
cudaError_t add_node(Stream* stream, Work work);

// cudaStreamWaitEvent, for when the stream, the event or both belong to a capture.
cudaError_t wait_in_capture(Stream* stream, const CapturedPoint& point);

// For the calls that wait, query or allocate. If a capture forbids them now, this spoils that
// capture and returns the error. `waits_for` is the stream that the call is about, if it has one.
cudaError_t refuse_during_capture(const char* call, const Stream* waits_for = nullptr);

}  // namespace gpusim
