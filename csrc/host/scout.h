// Brings tensors' descriptions into the caches, many at a time.
//
// After a forward and a backward pass they are all cold, and each is a chain of three pointers.
// Followed one after another, those chains make the snapshot wait for memory at every link.
//
// This only prefetches. If torch rearranges its TensorImpl, a step is slower and no less right.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace fusedopt {

namespace py = pybind11;

inline const void* const* words_of(const void* object) {
  return static_cast<const void* const*>(object);
}

// Which word of a Python tensor points to its TensorImpl; 0 if none does.
inline size_t find_impl_word(py::handle sample) {
  const auto impl = reinterpret_cast<const void*>(sample.attr("_cdata").cast<uintptr_t>());
  for (size_t i = 0; i < Py_TYPE(sample.ptr())->tp_basicsize / sizeof impl; ++i) {
    if (words_of(sample.ptr())[i] == impl) return i;
  }
  return 0;
}

class Scout {
 public:
  explicit Scout(size_t impl_word) : impl_word_(impl_word) {}

  // Asks for the TensorImpl.
  void visit(py::object tensor) {
    if (impl_word_ == 0) return;
    fetch(impl_of(tensor), kImplBytes);
    visited_.push_back(std::move(tensor));
  }

  // Asks for what the visited ones point to.
  void follow() {
    for (const py::object& tensor : visited_) {
      const void* const* impl = words_of(impl_of(tensor));
      fetch(impl[kStorageWord], kLineBytes);
      if (impl[kAutogradWord] == nullptr) continue;
      fetch(impl[kAutogradWord], kLineBytes);
      fetch(impl[kVersionWord], 0);
    }
    visited_.clear();
  }

 private:
  static constexpr int kLineBytes = 64, kImplBytes = 3 * kLineBytes;
  static constexpr int kStorageWord = 2, kAutogradWord = 3, kVersionWord = 5;

  static void fetch(const void* start, int last_offset) {
    for (int offset = 0; offset <= last_offset; offset += kLineBytes) {
      __builtin_prefetch(
          reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + offset));
    }
  }

  const void* impl_of(py::handle tensor) const { return words_of(tensor.ptr())[impl_word_]; }

  size_t impl_word_;
  std::vector<py::object> visited_;
};

}  // namespace fusedopt
