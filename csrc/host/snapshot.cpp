// A faster implementation of fusedopt/plan/snapshot.py, which explains snapshots and signatures.
//
// This module reads tensors through DLPack's C interface, so it does not link libtorch. It refuses
// no tensor itself: if DLPack cannot fully describe one, it returns None and Python takes over.

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "generated/layout.h"

namespace fusedopt {
namespace {

namespace py = pybind11;

struct Indescribable {};

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

int64_t word(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

int64_t address_of(const DLTensor& tensor) { return word(tensor.data) + tensor.byte_offset; }

std::string_view as_bytes(const std::vector<int64_t>& words) {
  return {reinterpret_cast<const char*>(words.data()), 8 * words.size()};
}

// A DTensor's mesh, placements and whole shape. Hashing them runs Python, so the hash is kept for
// as long as the DTensor has the same spec object.
struct Spec {
  py::object object;
  int64_t hash = 0;
};

// The address of a tensor's first element, and that of the byte after its last.
using Range = std::pair<int64_t, int64_t>;

Range range_of(const DLTensor& tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 0) return {address_of(tensor), address_of(tensor)};
    elements += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return {address_of(tensor), address_of(tensor) + elements * tensor.dtype.bits / 8};
}

// Finds out whether any range of one list intersects any range of another.
class Intersections {
 public:
  bool any(const std::vector<Range>& fixed, const std::vector<Range>& moving) {
    if (fixed != fixed_) {
      sorted_ = fixed_ = fixed;
      std::sort(sorted_.begin(), sorted_.end());
      // Replace each range's end by the highest end so far. One binary search then tells whether a
      // moving range intersects any fixed range.
      int64_t reach = 0;
      for (Range& range : sorted_) range.second = reach = std::max(reach, range.second);
    }
    return std::any_of(moving.begin(), moving.end(), [&](Range range) {
      const auto after = std::lower_bound(sorted_.begin(), sorted_.end(), Range{range.second, 0});
      return after != sorted_.begin() && std::prev(after)->second > range.first;
    });
  }

 private:
  std::vector<Range> fixed_, sorted_;
};

// What the last snapshot found at one position.
struct Seen {
  py::bytes signature;
  // The gradient's address and the size of its storage, when they were found to be sound.
  std::pair<int64_t, int64_t> grad_memory;
  Spec param_spec, grad_spec;
  // Hints for prefetching: the addresses of the first few tensors' Python objects, storages and
  // shapes.
  struct {
    const void *object, *storage, *shape;
  } tensors[6] = {};
};

// After a backward pass the tensors' metadata has left the caches, and each call into torch waits
// for memory. So the cache lines around the addresses that the last snapshot saw are requested a
// few positions ahead, which saves a quarter of the time. A tensor's other metadata tends to lie
// near its shape. That is only a guess, and the addresses may be stale, so they are never
// dereferenced.
constexpr size_t kLookAhead = 2;

void prefetch(const void* address, int first_line, int last_line) {
  for (int line = first_line; line <= last_line && address != nullptr; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(word(address) + 64 * line), 0, 2);
    // GCC finds that a function which only prefetches has no effect, and drops its calls.
    asm volatile("");
  }
}

void prefetch(const Seen& seen) {
  prefetch(seen.signature.ptr(), 0, 5);
  for (auto [object, storage, shape] : seen.tensors) {
    prefetch(object, 0, 0), prefetch(storage, -1, 0), prefetch(shape, -3, 2);
  }
}

// The state dict is usually in the order of the parameters. Walking through it beside them avoids
// hashing each tensor, which torch does in Python. Returns null unless `param` is the next key.
PyObject* next_state(py::handle states, py::handle param, Py_ssize_t& cursor) {
  Py_ssize_t next = cursor;
  PyObject *key, *state;
  if (!PyDict_Next(states.ptr(), &next, &key, &state) || key != param.ptr()) return nullptr;
  cursor = next;
  return state;
}

class Reader {
 public:
  Reader(py::type tensor_type, py::type parameter_type, const char* shard, const char* spec)
      : tensor_type_(tensor_type),
        parameter_type_(parameter_type),
        shard_(interned(shard)),
        spec_(interned(spec)) {
    const py::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    const auto* api = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api == nullptr) throw py::error_already_set();
    if (api->header.version.major != DLPACK_MAJOR_VERSION ||
        api->dltensor_from_py_object_no_sync == nullptr) {
      throw py::value_error("this torch has another version of DLPack");
    }
    describe_ = api->dltensor_from_py_object_no_sync;
  }

  // Returns the fields of a Python `Snapshot`, or None if some tensor cannot be described.
  py::object take(py::handle groups, py::list tokens, py::handle all_states, py::handle given) try {
    if (!PyDict_Check(all_states.ptr())) throw Indescribable{};
    py::list params, grads, states, signatures, storages;
    fixed_ranges_.clear(), grad_ranges_.clear();
    std::vector<int64_t> positions, addresses;
    Py_ssize_t cursor = 0;
    size_t position = 0, group_index = 0;
    for (const py::handle group : groups) {
      const auto token = tokens[group_index++].cast<int64_t>();
      for (const py::handle param : py::object(group[params_])) {
        if (position + kLookAhead < seen_.size()) prefetch(seen_[position + kLookAhead]);
        const py::object grad =
            given.is_none() ? py::getattr(param, grad_) : given[py::int_(position)];
        PyObject* state = next_state(all_states, param, cursor);
        if (!grad.is_none()) {
          if (state == nullptr) state = PyDict_GetItemWithError(all_states.ptr(), param.ptr());
          if (state == nullptr && PyErr_Occurred()) throw py::error_already_set();
          if (state == nullptr) state = Py_None;
          if (seen_.size() <= position) seen_.resize(position + 1);
          Seen& seen = seen_[position];
          params.append(param), grads.append(grad), states.append(py::handle(state));
          words_ = {word(param.ptr()), int64_t(position), token};
          read(param, grad, state, seen, storages);
          signatures.append(seen.signature);
          positions.push_back(position), addresses.push_back(seen.grad_memory.first);
        }
        ++position;
      }
    }
    return py::make_tuple(params, grads, states, signatures, py::bytes(as_bytes(positions)),
                          py::bytes(as_bytes(addresses)), position, storages,
                          intersections_.any(fixed_ranges_, grad_ranges_));
  } catch (const Indescribable&) {
    return py::none();
  }

  // Returns the `Moving` tuple of snapshot.py, or None if some tensor cannot be described.
  py::object describe_moving(py::list tensors) try {
    std::vector<int64_t> addresses;
    py::list storages;
    words_.clear();
    for (const py::handle tensor : tensors) {
      if (!is_plain(tensor)) throw Indescribable{};
      const Memory memory = note_metadata(tensor, storages);
      require_storage(tensor, memory);
      note_sign(tensor);
      addresses.push_back(memory.range.first);
    }
    return py::make_tuple(py::bytes(as_bytes(words_)), py::bytes(as_bytes(addresses)), storages);
  } catch (const Indescribable&) {
    return py::none();
  }

 private:
  struct Memory {
    Range range;
    int64_t storage_bytes, element_bytes;
    bool is_null;
    const void *storage, *shape;
  };

  // Completes the signature in `words_`, and brings `seen` up to date.
  void read(py::handle param, py::handle grad, py::handle state, Seen& seen, py::list& storages) {
    size_t count = 0;
    const auto note = [&](py::handle shard) {
      const Memory memory = note_metadata(shard, storages);
      if (count < std::size(seen.tensors)) {
        seen.tensors[count++] = {shard.ptr(), memory.storage, memory.shape};
      }
      return memory;
    };
    // The signature includes the storage's size, because a storage that is freed and allocated
    // again may get the same address with fewer bytes.
    const auto note_fixed = [&](const py::object& shard) {
      const Memory memory = note(shard);
      words_.push_back(memory.range.first), words_.push_back(memory.storage_bytes);
      fixed_ranges_.push_back(memory.range);
      note_sign(shard);
    };
    note_fixed(shard_of(param, &seen.param_spec));
    if (!state.is_none() && !PyDict_Check(state.ptr())) throw Indescribable{};
    PyObject *key, *value;
    for (Py_ssize_t cursor = 0; PyDict_Next(state.ptr(), &cursor, &key, &value);) {
      const auto held = py::reinterpret_borrow<py::object>(value);
      words_.push_back(py::hash(key));
      if (is_tensor(held)) note_fixed(shard_of(held));
    }
    const py::object grad_shard = shard_of(grad, &seen.grad_spec);
    const Memory memory = note(grad_shard);
    grad_ranges_.push_back(memory.range);
    note_sign(grad_shard);

    const bool unchanged = as_bytes(words_) == std::string_view(seen.signature);
    const std::pair grad_memory{memory.range.first, memory.storage_bytes};
    if (!unchanged || grad_memory != seen.grad_memory) require_storage(grad_shard, memory);
    // An unchanged signature stays the same object, which Python compares by its address alone.
    if (!unchanged) seen.signature = as_bytes(words_);
    seen.grad_memory = grad_memory;
  }

  static py::object call(const py::object& method, py::handle self) {
    return checked(PyObject_CallOneArg(method.ptr(), self.ptr()));
  }

  bool is_plain(py::handle object) const {
    const py::handle type = py::type::handle_of(object);
    return type.is(tensor_type_) || type.is(parameter_type_);
  }

  bool is_tensor(py::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }

  // Returns a DTensor's shard, and any other tensor as it is. If `last` is given, the hash of the
  // DTensor's spec is added to the signature, and cached in `last`.
  py::object shard_of(py::handle tensor, Spec* last = nullptr) {
    if (is_plain(tensor)) return py::reinterpret_borrow<py::object>(tensor);
    if (!is_tensor(tensor)) throw Indescribable{};
    py::object shard = py::getattr(tensor, shard_, py::none());
    if (shard.is_none()) return py::reinterpret_borrow<py::object>(tensor);
    if (!is_plain(shard)) throw Indescribable{};
    if (last != nullptr) {
      py::object spec = py::getattr(tensor, spec_, py::none());
      if (!spec.is(last->object)) *last = {spec, py::hash(spec)};
      words_.push_back(last->hash);
    }
    return shard;
  }

  // Notes a tensor's type, dtype, device, shape and strides, and adds its storage to `storages`.
  // No other thread runs between the two calls into torch, so the address lies in that storage.
  Memory note_metadata(py::handle object, py::list& storages) {
    const auto storage = py::reinterpret_steal<py::object>(
        PyObject_CallOneArg(untyped_storage_.ptr(), object.ptr()));
    DLTensor tensor;
    if (!storage || describe_(object.ptr(), &tensor) != 0) {
      PyErr_Clear();
      throw Indescribable{};
    }
    // A complex tensor may be a conjugate view, which DLPack does not show.
    if (tensor.dtype.code == kDLComplex || (tensor.ndim > 0 && tensor.strides == nullptr)) {
      throw Indescribable{};
    }
    words_.push_back(word(Py_TYPE(object.ptr())));
    words_.push_back(int64_t(tensor.ndim) << 48 | int64_t(tensor.device.device_type) << 40 |
                     int64_t(uint16_t(tensor.device.device_id)) << 16 | tensor.dtype.code << 8 |
                     tensor.dtype.bits);
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      words_.push_back(tensor.shape[dim]);
      words_.push_back(tensor.strides[dim]);
    }
    storages.append(storage);
    return {range_of(tensor),      int64_t(py::len(storage)),
            tensor.dtype.bits / 8, tensor.data == nullptr,
            storage.ptr(),         tensor.shape};
  }

  // DLPack does not show that a tensor is a negated view, so this asks torch. That call releases
  // the GIL, so other threads may run.
  void note_sign(py::handle object) { words_.push_back(call(is_neg_, object).ptr() == Py_True); }

  // A gradient's address goes straight into a table. If its storage is missing or too small,
  // Python must take over, and its gate for addresses gives the error.
  void require_storage(py::handle object, const Memory& memory) const {
    const int64_t bytes = memory.range.second - memory.range.first;
    const int64_t start = call(storage_offset_, object).cast<int64_t>() * memory.element_bytes;
    if (bytes > 0 && (memory.is_null || start + bytes > memory.storage_bytes))
      throw Indescribable{};
  }

  py::type tensor_type_, parameter_type_;
  py::object shard_, spec_;
  DLPackDLTensorFromPyObjectNoSync describe_;
  std::vector<int64_t> words_;  // the signature that is being written
  std::vector<Seen> seen_;
  std::vector<Range> fixed_ranges_, grad_ranges_;
  Intersections intersections_;
  py::object params_ = interned("params"), grad_ = interned("grad");
  py::object is_neg_ = tensor_type_.attr("is_neg");
  py::object storage_offset_ = tensor_type_.attr("storage_offset");
  py::object untyped_storage_ = tensor_type_.attr("untyped_storage");
};

}  // namespace
}  // namespace fusedopt

PYBIND11_MODULE(_snapshot, module) {
  using namespace fusedopt;

  module.attr("layout_digest") = kLayoutDigest;
  py::class_<Reader>(module, "Reader", py::module_local())
      .def(py::init<py::type, py::type, const char*, const char*>())
      .def("take", &Reader::take)
      .def("describe_moving", &Reader::describe_moving);
}
