// The quick way in for a NumPy array. Anything unusual is left to Python, which words the errors.
#pragma once

#include <Python.h>

#include <optional>

#include "../tables.h"

namespace p2ptree {

// A writable, C-contiguous array of a type that the buffer protocol can name. Needs the GIL.
class PlainBuffer {
 public:
  PlainBuffer() { view_.obj = nullptr; }
  PlainBuffer(const PlainBuffer&) = delete;
  ~PlainBuffer() { PyBuffer_Release(&view_); }

  bool open(PyObject* array, PyObject* ndarray_type) {
    if (reinterpret_cast<PyObject*>(Py_TYPE(array)) != ndarray_type) return false;
    if (PyObject_GetBuffer(array, &view_, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE | PyBUF_FORMAT) != 0) {
      PyErr_Clear();
      return false;
    }
    return view_.format[0] && !view_.format[1] && type().has_value();
  }

  Address address() const { return reinterpret_cast<Address>(view_.buf); }
  u64 bytes() const { return view_.len; }

  std::optional<Type> type() const {
    switch (view_.format[0]) {
      case 'e': return kFloat16;
      case 'f': return kFloat32;
      case 'd': return kFloat64;
      case 'b': return kInt8;
      case 'B': return kUint8;
      case 'i': return kInt32;
      case 'l':
      case 'q': return kInt64;
      default: return std::nullopt;
    }
  }

 private:
  Py_buffer view_;
};

inline std::optional<Op> op_named(PyObject* name) {
  static constexpr const char* kNames[] = {"sum", "avg", "prod", "min", "max"};
  for (u32 op = 0; op <= kMax && PyUnicode_Check(name); ++op)
    if (PyUnicode_CompareWithASCIIString(name, kNames[op]) == 0) return Op(op);
  return std::nullopt;
}

}  // namespace p2ptree
