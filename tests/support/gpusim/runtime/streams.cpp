// Streams, events, and the calls by which the host waits for them.

#include "devices.h"
#include "graphs.h"
#include "scheduler.h"

using namespace gpusim;

struct CUevent_st {
  int device;
  unsigned flags;
  // Where the event was last recorded: in a stream's queue, or in a capture.
  Milestone milestone = {};
  CapturedPoint captured = {};
  int polls = 0;
};

namespace {

// A query finds work unfinished this many times, so code that needs it finished must wait for it.
// The work then runs, so that a loop which polls comes to an end.
constexpr int kPollsBeforeProgress = 1000;

cudaError_t poll(Lock& lock, Milestone milestone, int& polls) {
  if (++polls % kPollsBeforeProgress == 0) run_until(lock, milestone);
  return milestone.is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t refuse_if_captured(const char* call, cudaEvent_t event) {
  if (const auto error = refuse_during_capture(call)) return error;
  if (!event->captured.capture_id) return cudaSuccess;
  return fail(cudaErrorCapturedEvent, "the event was last recorded in a capturing stream");
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  Lock lock = lock_simulator();
  if (const auto error = refuse_during_capture(__func__)) return error;
  counts.waits += 1;
  drain(lock, current_device);
  return result_of_work();
}

// Priorities are only hints, so the scheduler may ignore them.
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

// torch's streams never synchronise with the default stream, so no other kind is simulated.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* result, unsigned flags, int) {
  if (flags != cudaStreamNonBlocking) return unsupported("blocking streams");
  const Lock lock = lock_simulator();
  all_streams().push_back(*result = new Stream{current_device});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock = lock_simulator();
  Stream* const stream = stream_of(handle);
  if (const auto error = refuse_during_capture(__func__, stream)) return error;
  counts.waits += 1;
  run_until(lock, stream->end());
  return result_of_work();
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock = lock_simulator();
  Stream* const stream = stream_of(handle);
  if (const auto error = refuse_during_capture(__func__, stream)) return error;
  return poll(lock, stream->end(), stream->polls);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock lock = lock_simulator();
  Stream* const stream = stream_of(handle);
  const bool was_recorded = event->milestone.stream != nullptr;
  if (!was_recorded) return cudaSuccess;
  if (stream->capture || event->captured.capture_id) {
    return wait_in_capture(stream, event->captured);
  }
  return enqueue(lock, stream, {nullptr, false, event->milestone});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* result, unsigned flags) {
  *result = new CUevent_st{current_device, flags};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* result) { return cudaEventCreateWithFlags(result, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock = lock_simulator();
  Stream* const stream = stream_of(handle);
  if (stream->device != event->device) {
    return fail(cudaErrorInvalidResourceHandle, "the event belongs to another device");
  }
  // The record is a piece of work of its own, so that the event is not ready at once even on an
  // idle stream.
  const auto error = stream->capture ? cudaSuccess : enqueue(lock, stream, {});
  *event = {event->device, event->flags, stream->end(), captured_point(stream)};
  return error;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags ? unsupported("external events") : cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = lock_simulator();
  if (const auto error = refuse_if_captured(__func__, event)) return error;
  counts.waits += !event->milestone.is_reached();
  run_until(lock, event->milestone);
  return result_of_work();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock = lock_simulator();
  if (const auto error = refuse_if_captured(__func__, event)) return error;
  return poll(lock, event->milestone, event->polls);
}

// Each piece of work counts as a millisecond. The result is positive, and means nothing more.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock = lock_simulator();
  for (const cudaEvent_t event : {start, end}) {
    if (!event->milestone.stream || event->flags & cudaEventDisableTiming) {
      return fail(cudaErrorInvalidResourceHandle, "the event was not recorded, or is not timed");
    }
    if (!event->milestone.is_reached()) return fail(cudaErrorNotReady, "device not ready");
  }
  *milliseconds = int64_t(end->milestone.count - start->milestone.count);
  return cudaSuccess;
}

}  // extern "C"
