// `observe` of fusedopt/runtime/snapshot.py, several times faster.
//
// It judges nothing. It only writes down all that a plan depends on, so that Python can tell with
// one comparison whether the last plan still holds.

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "host/dlpack.h"
#include "host/scout.h"

namespace fusedopt {
namespace {

// Parameters that are scouted together: enough to keep the memory busy, few enough for its caches.
constexpr size_t kParty = 32;

// A tensor that DLPack cannot fully describe. The Python version takes over.
struct Indescribable {};

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

int64_t word(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

py::handle item(const py::list& list, size_t i) { return PyList_GET_ITEM(list.ptr(), i); }

// For a new list, whose items are still null.
void fill(py::list& list, size_t i, py::handle value) {
  PyList_SET_ITEM(list.ptr(), i, value.inc_ref().ptr());
}

// What is no dict has no entries.
template <class Visit>
void each_entry(py::handle dict, Visit visit) {
  PyObject *key, *value;
  for (Py_ssize_t cursor = 0; PyDict_Next(dict.ptr(), &cursor, &key, &value);) visit(key, value);
}

// Where a DTensor lies. Hashing it runs Python, so the hash is kept with the object.
struct Spec {
  py::object object;
  int64_t hash = 0;
};

// What the last snapshot found at one position.
struct Memory {
  py::bytes mark;
  int64_t grad_address = 0;
  bool grad_is_backed = false;  // by storage that is large enough
  Spec param_spec, grad_spec;
};

// The state dict is usually in the parameters' order. Walking beside it saves hashing each
// tensor, which torch does in Python.
class StateFinder {
 public:
  explicit StateFinder(py::dict states) : states_(states) {}

  py::handle find(py::handle param) {
    Py_ssize_t next = cursor_;
    PyObject *key, *state;
    if (PyDict_Next(states_.ptr(), &next, &key, &state) && key == param.ptr()) {
      cursor_ = next;
      return state;
    }
    state = PyDict_GetItemWithError(states_.ptr(), param.ptr());
    if (PyErr_Occurred()) throw py::error_already_set();
    return state != nullptr ? state : Py_None;
  }

 private:
  py::dict states_;
  Py_ssize_t cursor_ = 0;
};

// One for each optimizer.
class Observer {
 public:
  Observer(py::type tensor_type, py::type parameter_type, py::handle sample)
      : tensor_type_(tensor_type),
        parameter_type_(parameter_type),
        impl_word_(find_impl_word(sample)) {
    const py::object capsule = tensor_type.attr(dlpack::kAttribute);
    const auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
    if (api == nullptr) throw py::error_already_set();
    if (api->major != dlpack::kMajorVersion || api->describe == nullptr) {
      throw py::value_error("this torch speaks another version of DLPack");
    }
    describe_ = api->describe;
  }

  // (grads, states, marks, the bytes of the gradients' addresses), or None.
  py::object observe(py::list params, py::dict all_states, py::object given_grads) {
    const size_t count = params.size();
    py::list grads(count), states(count), marks(count);
    std::vector<int64_t> grad_addresses(count);
    StateFinder finder(all_states);
    Scout scout(impl_word_);
    memories_.resize(count);
    try {
      for (size_t first = 0; first < count; first += kParty) {
        const size_t end = std::min(count, first + kParty);
        for (size_t i = first; i < end; ++i) fill(states, i, finder.find(item(params, i)));
        for (size_t i = first; i < end; ++i) {
          send(scout, item(params, i));
          each_entry(item(states, i), [&](py::handle, py::handle value) { send(scout, value); });
        }
        scout.follow();
        for (size_t i = first; i < end; ++i) {
          fill(grads, i,
               given_grads.is_none() ? py::getattr(item(params, i), grad_)
                                     : py::object(given_grads[py::int_(i)]));
          send(scout, item(grads, i));
        }
        scout.follow();
        for (size_t i = first; i < end; ++i) {
          const py::handle grad = item(grads, i);
          fill(marks, i,
               grad.is_none() ? grad : mark(item(params, i), grad, item(states, i), memories_[i]));
          grad_addresses[i] = memories_[i].grad_address;
        }
      }
    } catch (const Indescribable&) {
      return py::none();
    }
    const py::bytes addresses(reinterpret_cast<const char*>(grad_addresses.data()), 8 * count);
    return py::make_tuple(grads, states, marks, addresses);
  }

 private:
  static py::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

  static py::object call(py::handle object, const py::object& method) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }

  void send(Scout& scout, py::handle object) const {
    if (!is_tensor(object)) return;
    scout.visit(py::reinterpret_borrow<py::object>(object));
    if (!is_plain(object)) scout.visit(unwrap(object));
  }

  // An unchanged mark is the same object, which Python compares at no cost.
  py::handle mark(py::handle param, py::handle grad, py::handle state, Memory& memory) {
    words_.assign(1, word(param.ptr()));
    note_placed(unwrap(param, memory.param_spec));
    note_gradient(unwrap(grad, memory.grad_spec), memory);
    if (!state.is_none()) note_state(state);
    const std::string_view bytes(reinterpret_cast<const char*>(words_.data()), 8 * words_.size());
    if (bytes != std::string_view(memory.mark)) memory.mark = py::bytes(bytes);
    return memory.mark;
  }

  bool is_tensor(py::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }

  bool is_plain(py::handle tensor) const {
    const py::handle type = py::type::handle_of(tensor);
    return type.is(tensor_type_) || type.is(parameter_type_);
  }

  // A DTensor's shard, or any other tensor as it is.
  py::object unwrap(py::handle tensor) const {
    py::object shard =
        is_plain(tensor) ? py::none() : py::getattr(tensor, local_tensor_, py::none());
    if (shard.is_none()) return py::reinterpret_borrow<py::object>(tensor);
    if (!is_plain(shard)) throw Indescribable{};
    return shard;
  }

  // The same, after noting a DTensor's mesh, placements and whole shape.
  py::object unwrap(py::handle tensor, Spec& last) {
    py::object shard = unwrap(tensor);
    if (shard.is(tensor)) return shard;
    py::object spec = py::getattr(tensor, spec_, py::none());
    if (!spec.is(last.object)) last = {spec, py::hash(spec)};
    words_.push_back(last.hash);
    return shard;
  }

  dlpack::Tensor note_form(py::handle object) {
    dlpack::Tensor tensor;
    if (describe_(object.ptr(), &tensor) != 0) {
      PyErr_Clear();
      throw Indescribable{};
    }
    // A complex tensor may be a conjugate view, which DLPack does not show.
    if (tensor.type_code == dlpack::kComplex || (tensor.ndim > 0 && tensor.strides == nullptr)) {
      throw Indescribable{};
    }
    words_.push_back(word(Py_TYPE(object.ptr())));
    words_.push_back(int64_t(tensor.ndim) << 48 | int64_t(tensor.device_type) << 40 |
                     int64_t(uint16_t(tensor.device_index)) << 16 | tensor.type_code << 8 |
                     tensor.bits);
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      words_.push_back(tensor.shape[dim]);
      words_.push_back(tensor.strides[dim]);
    }
    return tensor;
  }

  void note_placed(py::handle object) { words_.push_back(note_form(object).address()); }

  // A gradient's address is no part of a plan, so it cannot give away freed storage as the others
  // do. But resizing storage moves it, and only a gradient that has moved needs a closer look.
  void note_gradient(py::handle grad, Memory& memory) {
    const dlpack::Tensor tensor = note_form(grad);
    if (tensor.address() != memory.grad_address || !memory.grad_is_backed) {
      const auto offset = call(grad, storage_offset_).cast<int64_t>();
      const auto bytes = call(call(grad, untyped_storage_), nbytes_).cast<int64_t>();
      memory.grad_address = tensor.address();
      // Autograd's zeros have no memory either.
      memory.grad_is_backed =
          tensor.address() != 0 && (offset + tensor.extent()) * tensor.bits / 8 <= bytes;
    }
    words_.push_back(memory.grad_is_backed);
    words_.push_back(call(grad, is_neg_).ptr() == Py_True);
  }

  void note_state(py::handle state) {
    if (!PyDict_Check(state.ptr())) throw Indescribable{};
    each_entry(state, [&](py::handle key, py::handle value) {
      words_.push_back(py::hash(key));
      if (is_tensor(value)) note_placed(unwrap(value));
    });
  }

  py::type tensor_type_, parameter_type_;
  size_t impl_word_;
  int (*describe_)(void*, dlpack::Tensor*);
  std::vector<int64_t> words_;
  std::vector<Memory> memories_;
  py::object grad_ = interned("grad"), is_neg_ = interned("is_neg");
  py::object local_tensor_ = interned("_local_tensor"), spec_ = interned("_spec");
  py::object storage_offset_ = interned("storage_offset");
  py::object untyped_storage_ = interned("untyped_storage"), nbytes_ = interned("nbytes");
};

}  // namespace
}  // namespace fusedopt

PYBIND11_MODULE(_snapshot, module) {
  pybind11::class_<fusedopt::Observer>(module, "Observer", pybind11::module_local())
      .def(pybind11::init<pybind11::type, pybind11::type, pybind11::handle>())
      .def("observe", &fusedopt::Observer::observe);
}
