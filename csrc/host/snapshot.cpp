// Snapshot.take of fusedopt/runtime/snapshot.py, several times faster.
//
// It judges nothing. It only writes down all that a plan depends on, so that Python can tell with
// one comparison whether the last plan still holds.

#include <pybind11/pybind11.h>

#include <vector>

#include "host/dlpack.h"

namespace fusedopt {
namespace {

namespace py = pybind11;

// A tensor that DLPack cannot fully describe. The Python version takes over.
struct Indescribable {};

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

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

class Observer {
 public:
  explicit Observer(py::type tensor_type) : tensor_type_(tensor_type) {
    const py::object capsule = tensor_type.attr(dlpack::kAttribute);
    const auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
    if (api == nullptr) throw py::error_already_set();
    if (api->major != dlpack::kMajorVersion || api->describe == nullptr) {
      throw py::value_error("this torch speaks another version of DLPack");
    }
    describe_ = api->describe;
  }

  // (grads, states, signature), or None.
  py::object observe(py::list params, py::dict all_states) const {
    const size_t count = params.size();
    py::list grads(count), states(count);
    StateFinder finder(all_states);
    Signature signature;
    signature.reserve(48 * count);
    try {
      for (size_t i = 0; i < count; ++i) {
        const py::object param = params[i];
        const py::object grad = checked(PyObject_GetAttr(param.ptr(), grad_.ptr()));
        const py::handle state = finder.find(param);
        grads[i] = grad;
        states[i] = state;
        signature.push_back(grad.is_none() ? 0 : word(param.ptr()));
        if (grad.is_none()) continue;
        note_placed(param, signature);
        note_gradient(grad, signature);
        if (!state.is_none()) note_state(state, signature);
        signature.push_back(0);
      }
    } catch (const Indescribable&) {
      return py::none();
    }
    const py::bytes bytes(reinterpret_cast<const char*>(signature.data()), 8 * signature.size());
    return py::make_tuple(grads, states, bytes);
  }

 private:
  using Signature = std::vector<int64_t>;

  static int64_t word(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

  static py::object call(py::handle object, const py::object& method) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }

  // Returns the address, which is not part of the form.
  int64_t note_form(py::handle object, Signature& signature) const {
    dlpack::Tensor tensor;
    if (describe_(object.ptr(), &tensor) != 0) {
      PyErr_Clear();
      throw Indescribable{};
    }
    // A complex tensor may be a conjugate view, which DLPack does not show.
    if (tensor.type_code == dlpack::kComplex || (tensor.ndim > 0 && tensor.strides == nullptr)) {
      throw Indescribable{};
    }
    signature.push_back(word(Py_TYPE(object.ptr())));
    signature.push_back(int64_t(tensor.ndim) << 48 | int64_t(tensor.device_type) << 40 |
                        int64_t(uint16_t(tensor.device_index)) << 16 | tensor.type_code << 8 |
                        tensor.bits);
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      signature.push_back(tensor.shape[dim]);
      signature.push_back(tensor.strides[dim]);
    }
    return word(tensor.data) + int64_t(tensor.byte_offset);
  }

  void note_placed(py::handle object, Signature& signature) const {
    signature.push_back(note_form(object, signature));
  }

  // DLPack shows neither a negated view nor freed storage. Elsewhere the address gives those away.
  void note_gradient(py::handle grad, Signature& signature) const {
    signature.push_back(note_form(grad, signature) == 0);  // autograd's zeros have no memory
    signature.push_back(call(grad, is_neg_).is(py::handle(Py_True)));
    signature.push_back(PyLong_AsLongLong(call(grad, storage_offset_).ptr()));
    signature.push_back(PyLong_AsLongLong(call(call(grad, untyped_storage_), nbytes_).ptr()));
  }

  void note_state(py::handle state, Signature& signature) const {
    if (!PyDict_Check(state.ptr())) throw Indescribable{};
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(state)) {
      signature.push_back(py::hash(key));
      if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
        note_placed(value, signature);
      }
    }
  }

  py::type tensor_type_;
  int (*describe_)(void*, dlpack::Tensor*);
  py::object grad_ = interned("grad"), is_neg_ = interned("is_neg");
  py::object storage_offset_ = interned("storage_offset");
  py::object untyped_storage_ = interned("untyped_storage"), nbytes_ = interned("nbytes");
};

}  // namespace
}  // namespace fusedopt

PYBIND11_MODULE(_snapshot, module) {
  pybind11::class_<fusedopt::Observer>(module, "Observer", pybind11::module_local())
      .def(pybind11::init<pybind11::type>())
      .def("observe", &fusedopt::Observer::observe);
}
