// A faster implementation of fusedopt/step/inputs.py, which explains the inputs and signatures.
//
// This module reads tensors through DLPack's C interface, so it does not link libtorch. It refuses
// no tensor itself: if DLPack cannot fully describe one, it returns None and Python takes over.

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "host/dlpack.h"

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

int64_t address_of(const dlpack::Tensor& tensor) { return word(tensor.data) + tensor.byte_offset; }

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

Range range_of(const dlpack::Tensor& tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 0) return {address_of(tensor), address_of(tensor)};
    elements += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return {address_of(tensor), address_of(tensor) + elements * tensor.dtype_bits / 8};
}

// Finds intersections with the ranges that a step may write. Those seldom move, so they are sorted
// only when they have.
class Written {
 public:
  void become(const std::vector<Range>& ranges) {
    if (ranges == ranges_) return;
    sorted_ = ranges_ = ranges;
    std::sort(sorted_.begin(), sorted_.end());
    // Replace each range's end by the highest end so far. One binary search then tells whether
    // another range intersects any of these.
    int64_t reach = 0;
    overlap_ = false;
    for (Range& range : sorted_) {
      overlap_ |= range.first < std::min(reach, range.second);
      range.second = reach = std::max(reach, range.second);
    }
  }

  bool overlap_each_other() const { return overlap_; }

  bool intersect(const std::vector<Range>& others) const {
    return std::any_of(others.begin(), others.end(), [&](Range range) {
      const auto after = std::lower_bound(sorted_.begin(), sorted_.end(), Range{range.second, 0});
      return after != sorted_.begin() && std::prev(after)->second > range.first;
    });
  }

 private:
  std::vector<Range> ranges_, sorted_;
  bool overlap_ = false;
};

// Collects the addresses of state tensors in a column for each key, with a row for each parameter.
class Columns {
 public:
  void set(py::handle key, size_t row, int64_t address) {
    std::vector<int64_t>& column = columns_[number_of(key)];
    column.resize(row);
    column.push_back(address);
  }

  // A parameter that lacks a key has the address 0 there.
  py::dict by_key(size_t rows) {
    py::dict result;
    for (size_t i = 0; i < keys_.size(); ++i) {
      columns_[i].resize(rows);
      result[keys_[i]] = py::bytes(as_bytes(columns_[i]));
    }
    return result;
  }

 private:
  // A state has few keys, and nearly always the very same objects as the state before it.
  size_t number_of(py::handle key) {
    for (size_t i = 0; i < keys_.size(); ++i) {
      if (keys_[i].is(key)) return i;
    }
    for (size_t i = 0; i < keys_.size(); ++i) {
      if (keys_[i].equal(key)) return i;
    }
    keys_.push_back(py::reinterpret_borrow<py::object>(key));
    columns_.emplace_back();
    return keys_.size() - 1;
  }

  std::vector<py::object> keys_;
  std::vector<std::vector<int64_t>> columns_;
};

// What the last step found in one tensor.
struct SeenTensor {
  // Its address and the size of its storage, which were found to be sound.
  int64_t address = 0, storage_bytes = 0;
  Spec spec;
  // Hints for prefetching: the addresses of its Python object, its storage and its shape.
  const void *object = nullptr, *storage = nullptr, *shape = nullptr;
};

// What the last step found for one parameter. The tensors are the parameter, its state and its
// gradient, in that order.
struct Seen {
  py::bytes signature;
  std::vector<SeenTensor> tensors;
};

// After a backward pass the tensors' metadata has left the caches, and each call into torch waits
// for memory. So the cache lines around the addresses that the last step saw are requested a
// few parameters ahead, which saves a quarter of the time. A tensor's other metadata tends to lie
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
  for (const SeenTensor& tensor : seen.tensors) {
    prefetch(tensor.object, 0, 0), prefetch(tensor.storage, -1, 0), prefetch(tensor.shape, -3, 2);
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
    const auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api == nullptr) throw py::error_already_set();
    if (api->major_version != dlpack::kMajorVersion || api->describe == nullptr) {
      throw py::value_error("this torch has another version of DLPack");
    }
    describe_ = api->describe;
  }

  // Both return the fields of a Python `StepInputs`, or None if some tensor cannot be described.
  py::object read_groups(py::handle groups, py::list versions, py::handle states) try {
    if (!PyDict_Check(states.ptr())) throw Indescribable{};
    Found found;
    Py_ssize_t cursor = 0;
    size_t index = 0, group_index = 0;
    for (const py::handle group : groups) {
      const auto version = versions[group_index++].cast<int64_t>();
      for (const py::handle param : py::object(group[params_])) {
        if (index + kLookAhead < seen_.size()) prefetch(seen_[index + kLookAhead]);
        const py::object grad = py::getattr(param, grad_);
        PyObject* state = next_state(states, param, cursor);
        if (!grad.is_none()) {
          if (state == nullptr) state = PyDict_GetItemWithError(states.ptr(), param.ptr());
          if (state == nullptr && PyErr_Occurred()) throw py::error_already_set();
          add({index, version, word(param.ptr()), param, grad, state ? state : Py_None}, found);
        }
        ++index;
      }
    }
    return finish(found, index);
  } catch (const Indescribable&) {
    return py::none();
  }

  py::object read_listed(py::list listed, size_t param_count) try {
    Found found;
    for (const py::handle item : listed) {
      const auto own = py::reinterpret_borrow<py::tuple>(item);
      const auto index = own[0].cast<size_t>();
      add({index, own[1].cast<int64_t>(), own[2].cast<int64_t>(), own[3], own[4], own[5]}, found);
    }
    return finish(found, param_count);
  } catch (const Indescribable&) {
    return py::none();
  }

 private:
  // The `Listed` of inputs.py.
  struct Listed {
    size_t index;
    int64_t group_version, identity;
    py::handle param, grad, state;
  };

  struct Found {
    py::list params, grads, states, signatures, storages;
    std::vector<int64_t> indices, of_params, of_grads;
    Columns of_state;
    std::vector<Range> written, read;
  };

  struct Memory {
    Range range;
    int64_t storage_bytes, element_bytes;
    bool is_null;
    const void *storage, *shape;
  };

  // Each tensor of one parameter, or its shard.
  using Tensors = std::vector<std::pair<py::object, Memory>>;

  void add(const Listed& listed, Found& found) {
    if (seen_.size() <= listed.index) seen_.resize(listed.index + 1);
    Seen& seen = seen_[listed.index];
    found.params.append(listed.param), found.grads.append(listed.grad);
    found.states.append(listed.state);
    words_ = {listed.identity, int64_t(listed.index), listed.group_version};
    Tensors tensors;
    tensors.reserve(seen.tensors.size());
    const auto note = [&](py::handle tensor) {
      if (seen.tensors.size() == tensors.size()) seen.tensors.emplace_back();
      py::object shard = shard_of(tensor, seen.tensors[tensors.size()].spec);
      const Memory memory = note_metadata(shard, found.storages);
      note_sign(shard);
      tensors.emplace_back(std::move(shard), memory);
      return memory.range;
    };
    found.written.push_back(note(listed.param));
    found.of_params.push_back(found.written.back().first);
    if (!listed.state.is_none() && !PyDict_Check(listed.state.ptr())) throw Indescribable{};
    PyObject *key, *value;
    for (Py_ssize_t cursor = 0; PyDict_Next(listed.state.ptr(), &cursor, &key, &value);) {
      const auto held_key = py::reinterpret_borrow<py::object>(key);
      const auto held = py::reinterpret_borrow<py::object>(value);
      words_.push_back(py::hash(key));
      if (!is_tensor(held)) continue;
      // A parameter that is listed as its own master has no master.
      words_.push_back(held.is(listed.param));
      found.written.push_back(note(held));
      found.of_state.set(held_key, found.indices.size(), found.written.back().first);
    }
    // A tensor that is scaled in place, or only measured, is its own gradient.
    const bool is_own_gradient = listed.grad.is(listed.param);
    if (!is_own_gradient) found.read.push_back(note(listed.grad));
    found.of_grads.push_back(is_own_gradient ? found.of_params.back() : found.read.back().first);
    update(seen, tensors);
    found.signatures.append(seen.signature);
    found.indices.push_back(listed.index);
  }

  py::object finish(Found& found, size_t param_count) {
    py::dict addresses = found.of_state.by_key(found.indices.size());
    addresses[param_] = py::bytes(as_bytes(found.of_params));
    written_.become(found.written);
    return py::make_tuple(found.params, found.grads, found.states, found.signatures,
                          py::bytes(as_bytes(found.indices)), py::bytes(as_bytes(found.of_grads)),
                          addresses, param_count, found.storages, written_.intersect(found.read),
                          written_.overlap_each_other());
  }

  // Checks the memory of any of `tensors` that has changed, and brings `seen` up to date.
  void update(Seen& seen, const Tensors& tensors) {
    // A storage that is freed and allocated again may get the same address with fewer bytes.
    const bool unchanged = as_bytes(words_) == std::string_view(seen.signature);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& [shard, memory] = tensors[i];
      const SeenTensor& last = seen.tensors[i];
      const bool stayed =
          last.address == memory.range.first && last.storage_bytes == memory.storage_bytes;
      if (!unchanged || !stayed) require_storage(shard, memory);
    }
    // An unchanged signature stays the same object, which Python compares by its address alone.
    if (!unchanged) seen.signature = as_bytes(words_);
    seen.tensors.resize(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& [shard, memory] = tensors[i];
      SeenTensor& last = seen.tensors[i];
      last.address = memory.range.first, last.storage_bytes = memory.storage_bytes;
      last.object = shard.ptr(), last.storage = memory.storage, last.shape = memory.shape;
    }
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

  // Returns a DTensor's shard, and any other tensor as it is. The hash of a DTensor's spec is added
  // to the signature, and cached in `last`.
  py::object shard_of(py::handle tensor, Spec& last) {
    if (is_plain(tensor)) return py::reinterpret_borrow<py::object>(tensor);
    if (!is_tensor(tensor)) throw Indescribable{};
    py::object shard = py::getattr(tensor, shard_, py::none());
    if (shard.is_none()) return py::reinterpret_borrow<py::object>(tensor);
    if (!is_plain(shard)) throw Indescribable{};
    py::object spec = py::getattr(tensor, spec_, py::none());
    if (!spec.is(last.object)) last = {spec, py::hash(spec)};
    words_.push_back(last.hash);
    return shard;
  }

  // Notes a tensor's type, dtype, device, shape and strides, and adds its storage to `storages`.
  // No other thread runs between the two calls into torch, so the address lies in that storage.
  Memory note_metadata(py::handle object, py::list& storages) {
    const auto storage = py::reinterpret_steal<py::object>(
        PyObject_CallOneArg(untyped_storage_.ptr(), object.ptr()));
    dlpack::Tensor tensor;
    if (!storage || describe_(object.ptr(), &tensor) != 0) {
      PyErr_Clear();
      throw Indescribable{};
    }
    // A complex tensor may be a conjugate view, which DLPack does not show.
    if (tensor.dtype_code == dlpack::kComplexCode ||
        (tensor.ndim > 0 && tensor.strides == nullptr)) {
      throw Indescribable{};
    }
    words_.push_back(word(Py_TYPE(object.ptr())));
    words_.push_back(int64_t(tensor.ndim) << 48 | int64_t(tensor.device_type) << 40 |
                     int64_t(uint16_t(tensor.device_id)) << 16 | tensor.dtype_code << 8 |
                     tensor.dtype_bits);
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      words_.push_back(tensor.shape[dim]);
      words_.push_back(tensor.strides[dim]);
    }
    storages.append(storage);
    return {range_of(tensor),      int64_t(py::len(storage)),
            tensor.dtype_bits / 8, tensor.data == nullptr,
            storage.ptr(),         tensor.shape};
  }

  // DLPack does not show that a tensor is a negated view, so this asks torch. That call releases
  // the GIL, so other threads may run.
  void note_sign(py::handle object) { words_.push_back(call(is_neg_, object).ptr() == Py_True); }

  // An address goes straight into a table. If the tensor's storage is missing or too small,
  // Python must take over, and its gate for addresses gives the error.
  void require_storage(py::handle object, const Memory& memory) const {
    const int64_t bytes = memory.range.second - memory.range.first;
    const int64_t start = call(storage_offset_, object).cast<int64_t>() * memory.element_bytes;
    if (bytes > 0 && (memory.is_null || start + bytes > memory.storage_bytes))
      throw Indescribable{};
  }

  py::type tensor_type_, parameter_type_;
  py::object shard_, spec_;
  dlpack::Describe describe_;
  std::vector<int64_t> words_;  // the signature that is being written
  std::vector<Seen> seen_;
  Written written_;
  py::object params_ = interned("params"), param_ = interned("param"), grad_ = interned("grad");
  py::object is_neg_ = tensor_type_.attr("is_neg");
  py::object storage_offset_ = tensor_type_.attr("storage_offset");
  py::object untyped_storage_ = tensor_type_.attr("untyped_storage");
};

}  // namespace

void bind_inputs(py::module_& module) {
  py::class_<Reader>(module, "Reader", py::module_local())
      .def(py::init<py::type, py::type, const char*, const char*>())
      .def("read_groups", &Reader::read_groups)
      .def("read_listed", &Reader::read_listed);
}

}  // namespace fusedopt
