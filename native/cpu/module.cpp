// p2ptree._native. Its types are declared in p2ptree/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <cstdio>
#include <memory>

#include "buffer.h"
#include "pool.h"
#include "rank.h"

namespace nb = nanobind;
using namespace p2ptree;

namespace {

PyObject* ndarray_type;

std::vector<Forest> forests_of(const std::vector<std::vector<Tree>>& plans) { return {plans.begin(), plans.end()}; }

bool is_list_of(nb::handle list, size_t size) {
  return (PyList_Check(list.ptr()) || PyTuple_Check(list.ptr())) && nb::len(list) == size;
}

bool try_pool_all_reduce(Pool& pool, nb::handle list, nb::handle op_name, nb::handle out) {
  const size_t size = pool.size;
  const std::optional<Op> op = op_named(op_name.ptr());
  if (!op || !is_list_of(list, size) || !(out.is_none() || is_list_of(out, size))) return false;
  const size_t count = out.is_none() ? size : 2 * size;
  const auto buffers = std::make_unique<PlainBuffer[]>(count);
  Arrays arrays;
  arrays.size = size;
  for (size_t i = 0; i < count; ++i) {
    PlainBuffer& buffer = buffers[i];
    if (!buffer.open(PySequence_Fast_GET_ITEM((i < size ? list : out).ptr(), i % size), ndarray_type)) return false;
    if (buffer.bytes() != buffers[0].bytes() || buffer.type() != buffers[0].type()) return false;
    for (size_t j = 0; j < i; ++j) {
      const Address a = buffer.address(), b = buffers[j].address();
      if ((a > b ? a - b : b - a) < buffer.bytes()) return false;
    }
    arrays.outputs[i % size] = at<char>(buffer.address());
    if (i < size) arrays.inputs[i] = arrays.outputs[i];
  }
  const nb::gil_scoped_release unlocked;
  pool.run({0, buffers[0].bytes(), kAllReduce, *buffers[0].type(), *op, 0, 0, 0}, arrays);
  return true;
}

void run_pool(Pool& pool, u32 collective, u64 bytes, u32 type, u32 op, u32 root, const std::vector<Address>& inputs,
              const std::vector<Address>& outputs) {
  Arrays arrays;
  arrays.size = inputs.size();
  for (u32 i = 0; i < arrays.size; ++i) arrays.inputs[i] = at<char>(inputs[i]), arrays.outputs[i] = at<char>(outputs[i]);
  const nb::gil_scoped_release unlocked;
  pool.run({0, bytes, collective, type, op, root, 0, 0}, arrays);
}

// Running Python code also runs signal handlers, which is how Ctrl-C ends a wait.
Lookout lookout_of(nb::handle callable) {
  return [callable] {
    const nb::gil_scoped_acquire locked;
    callable();
  };
}

u32 run_rank(Rank& rank, const Call& call, nb::handle lookout) {
  const bool in_place = !call.output || call.output == call.input;
  const Location location = in_place ? rank.locate(call.input, call.bytes) : Location{};  // the GIL guards segments
  const nb::gil_scoped_release unlocked;
  return rank.run(call, location, lookout_of(lookout));
}

std::optional<u32> try_rank_all_reduce(Rank& rank, nb::handle array, nb::handle op_name, nb::handle lookout) {
  const std::optional<Op> op = op_named(op_name.ptr());
  PlainBuffer buffer;
  if (!op || !buffer.open(array.ptr(), ndarray_type)) return std::nullopt;
  return run_rank(rank, {0, buffer.bytes(), kAllReduce, *buffer.type(), *op, 0, buffer.address(), buffer.address()}, lookout);
}

// Unlike Python's mmap, this holds no descriptor. Even with none to map it is shared: after a fork, a
// write to private memory could move to a new page and leave the GPU reading the old one.
struct Mapping {
  Mapping(int descriptor, u64 offset, u64 bytes)
      : memory(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (descriptor < 0 ? MAP_ANONYMOUS : 0),
                    descriptor, offset)),
        bytes(bytes) {
    if (memory != MAP_FAILED) return;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(memory, bytes); }

  void* memory;
  u64 bytes;
};

// NumPy cannot import bfloat16 by DLPack.
nb::tuple describe_dlpack(nb::handle capsule) {
  nb::ndarray<> writable;
  const bool is_writable = nb::try_cast(capsule, writable, false);
  const auto view = is_writable ? nb::ndarray<nb::ro>(writable) : nb::cast<nb::ndarray<nb::ro>>(capsule, false);
  nb::list shape, strides;
  for (size_t i = 0; i < view.ndim(); ++i) shape.append(view.shape(i)), strides.append(view.stride(i));
  const nb::capsule owner(new auto(view), [](void* held) noexcept { delete static_cast<nb::ndarray<nb::ro>*>(held); });
  return nb::make_tuple(reinterpret_cast<Address>(view.data()), view.dtype().code, view.dtype().bits, shape, strides,
                        is_writable, owner);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a daemon thread may hold an engine at exit
  ndarray_type = nb::object(nb::module_::import_("numpy").attr("ndarray")).release().ptr();

  nb::class_<Pool>(m, "Pool")
      .def("__init__",
           [](Pool* pool, u32 size, std::vector<u64> limits, const std::vector<std::vector<Tree>>& plans, u32 threads) {
             new (pool) Pool(size, Ladder(std::move(limits)), forests_of(plans), threads);
           })
      .def("try_all_reduce", try_pool_all_reduce, nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def("run", run_pool)
      .def("stop", &Pool::stop);

  nb::class_<Exchange>(m, "Exchange")
      .def(nb::init<u32, u32, Address, u64, u64>())
      .def_static("bytes_for", Exchange::bytes_for);

  nb::class_<Rank>(m, "Rank")
      .def("__init__",
           [](Rank* rank, Address member, Address bell, std::vector<u64> limits,
              const std::vector<std::vector<Tree>>& plans, const Exchange& exchange, bool crowded) {
             new (rank) Rank(member, bell, Ladder(std::move(limits)), forests_of(plans), exchange, crowded);
           })
      .def("try_all_reduce", try_rank_all_reduce, nb::arg().none(), nb::arg().none(), nb::arg())
      .def("run",
           [](Rank& rank, u32 collective, u64 bytes, u32 type, u32 op, u32 root, Address input, Address output,
              nb::handle lookout) { return run_rank(rank, {0, bytes, collective, type, op, root, input, output}, lookout); })
      .def("recover",
           [](Rank& rank, nb::handle lookout) -> u32 {
             const nb::gil_scoped_release unlocked;
             return rank.recover(lookout_of(lookout));
           })
      .def("add_segment", &Rank::add_segment)
      .def("remove_segment", &Rank::remove_segment);

  nb::class_<Mapping>(m, "Mapping")
      .def(nb::init<int, u64, u64>())
      .def_prop_ro("address", [](const Mapping& mapping) { return reinterpret_cast<Address>(mapping.memory); })
      .def("give_back", [](const Mapping& mapping, u64 offset, u64 bytes) {
        madvise(static_cast<char*>(mapping.memory) + offset, bytes, MADV_REMOVE);
      });

  m.def("describe_dlpack", describe_dlpack);
  // An exception in an exit handler does not change the exit status. This does, after all have run.
  m.def("fail_at_exit", [] { Py_AtExit([] { std::fflush(nullptr), _exit(1); }); });
}
