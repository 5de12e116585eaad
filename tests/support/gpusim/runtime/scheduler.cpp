// Python's header must come first.
#include <Python.h>

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "devices.h"
#include "graphs.h"
#include "memory.h"
#include "scheduler.h"

namespace gpusim {
namespace {

// As on a GPU, a host that is this far ahead of a stream is held up.
constexpr size_t kLongestQueue = 4096;

// What a host thread waits for.
using Goal = std::vector<Milestone>;

bool is_reached(const Goal& goal) {
  return std::all_of(goal.begin(), goal.end(), std::mem_fn(&Milestone::is_reached));
}

// This is never destroyed, because torch calls the runtime from its own static destructors.
struct Scheduler {
  std::mutex mutex;
  std::condition_variable has_goal, reached_goal;
  std::vector<Stream*> streams;
  std::deque<Goal> goals;
  // The traceback of the first failure that has not been reported.
  std::string failure;
  uint64_t last_serial = 0;
  bool is_eager = false, has_stopped = false;
}& scheduler = *new Scheduler;

// For each stream, how much of its work must finish before some goal is reached.
using Needs = std::map<Stream*, uint64_t>;

void add_needs(Milestone goal, Needs& needs) {
  Stream* const stream = goal.stream;
  const uint64_t known = std::max(needs[stream], stream->finished);
  needs[stream] = std::max(known, goal.count);
  for (uint64_t i = known; i < goal.count; ++i) {
    const Milestone after = stream->queue[i - stream->finished].after;
    if (!after.is_reached()) add_needs(after, needs);
  }
}

// Work only ever waits for older work, so some needed stream is always ready.
Stream* newest_ready(const Needs& needs) {
  Stream* newest = nullptr;
  for (const auto& [stream, count] : needs) {
    if (stream->finished >= count || !stream->queue.front().after.is_reached()) continue;
    if (!newest || stream->queue.front().serial > newest->queue.front().serial) newest = stream;
  }
  return newest;
}

void work_towards(Lock& lock, const Goal goal) {
  Needs needs;
  for (const Milestone milestone : goal) add_needs(milestone, needs);
  while (!is_reached(goal)) {
    Stream* const stream = newest_ready(needs);
    if (const Work& work = stream->queue.front(); work.run) {
      if (work.is_kernel) expose_memory_of(stream->device);
      // The work may need the GIL, whose holder may be waiting for the lock.
      lock.unlock();
      work.run();
      lock.lock();
    }
    stream->queue.pop_front();
    stream->finished += 1;
  }
  expose_memory_of(kNoDevice);
}

void wait_for(Lock& lock, const Goal& goal) {
  const auto is_over = [&] { return is_reached(goal) || scheduler.has_stopped; };
  if (is_over()) return;
  scheduler.goals.push_back(goal);
  scheduler.has_goal.notify_one();
  // The devices' thread runs Python, so this thread gives up the GIL. It takes the GIL back without
  // the lock, because the GIL's next holder may be waiting for the lock.
  PyThreadState* const python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  scheduler.reached_goal.wait(lock, is_over);
  if (python) {
    lock.unlock();
    PyEval_RestoreThread(python);
    lock.lock();
  }
}

}  // namespace

Counts counts;

bool Milestone::is_reached() const { return stream == nullptr || stream->finished >= count; }

Lock lock_simulator() { return Lock(scheduler.mutex); }

std::vector<Stream*>& all_streams() {
  auto& streams = scheduler.streams;
  while (streams.size() < kDevices) streams.push_back(new Stream{int(streams.size())});
  return streams;
}

Stream* stream_of(cudaStream_t handle) {
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? all_streams()[current_device] : handle;
}

cudaError_t enqueue(Lock& lock, Stream* stream, Work work) {
  if (stream->capture) return add_node(stream, std::move(work));
  counts.kernels += work.is_kernel;
  work.serial = ++scheduler.last_serial;
  stream->queue.push_back(std::move(work));
  stream->issued += 1;
  if (scheduler.is_eager) {
    run_until(lock, stream->end());
  } else if (stream->queue.size() > kLongestQueue) {
    run_until(lock, {stream, stream->issued - kLongestQueue / 2});
  }
  return cudaSuccess;
}

void run_until(Lock& lock, Milestone milestone) {
  if (!milestone.is_reached()) wait_for(lock, {milestone});
}

void drain(Lock& lock, int device) {
  Goal ends;
  for (Stream* stream : all_streams()) {
    if (stream->device == device) ends.push_back(stream->end());
  }
  wait_for(lock, ends);
}

cudaError_t result_of_work() {
  if (scheduler.failure.empty()) return cudaSuccess;
  // Unlike a real GPU, this one is usable afterwards, so that one failure ends only one test.
  const std::string failure = std::exchange(scheduler.failure, "");
  fail(cudaPeekAtLastError(), "earlier work on the simulated GPU failed:\n" + failure);
  return cudaErrorLaunchFailure;
}

bool is_eager() { return scheduler.is_eager; }

}  // namespace gpusim

using namespace gpusim;

extern "C" {

// The body of the devices' thread. It returns after gpusim_stop. If `is_eager`, all work runs as
// soon as it is queued.
void gpusim_run_devices(bool is_eager) {
  Lock lock = lock_simulator();
  scheduler.is_eager = is_eager;
  for (;;) {
    scheduler.has_goal.wait(lock, [] { return !scheduler.goals.empty() || scheduler.has_stopped; });
    if (scheduler.has_stopped) return;
    work_towards(lock, scheduler.goals.front());
    scheduler.goals.pop_front();
    scheduler.reached_goal.notify_all();
  }
}

// Finishes all work. From then on every wait returns at once, since a Python that is shutting down
// can run no more.
void gpusim_stop() {
  Lock lock = lock_simulator();
  for (int device = 0; device < kDevices; ++device) drain(lock, device);
  scheduler.has_stopped = true;
  scheduler.has_goal.notify_all();
  scheduler.reached_goal.notify_all();
}

// Finishes a stream's work. Unlike cudaStreamSynchronize, this does not count as a wait.
void gpusim_finish(int device, cudaStream_t stream) {
  Lock lock = lock_simulator();
  run_until(lock, (stream ? stream : all_streams()[device])->end());
}

void gpusim_note_failure(const char* traceback) {
  const Lock lock = lock_simulator();
  if (scheduler.failure.empty()) scheduler.failure = traceback;
}

cudaError_t gpusim_result_of_work() {
  const Lock lock = lock_simulator();
  return result_of_work();
}

const Counts* gpusim_counts() { return &counts; }

}  // extern "C"
