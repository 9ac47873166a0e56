// The lock that a call holds. It is native so that no signal handler runs halfway through taking it or
// giving it back. p2ptree/runtime/membership/turns.py supplies `refuse` and `ended`.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace p2ptree {

namespace nb = nanobind;

class Turn {
 public:
  ~Turn() { PyThread_free_lock(lock_); }

  bool is_taken() const { return holder_ != 0; }
  bool is_mine() const { return holder_ == PyThread_get_thread_ident(); }

  void take() {
    while (PyThread_acquire_lock_timed(lock_, 0, 0) != PY_LOCK_ACQUIRED && !wait_until_signalled())
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    holder_ = PyThread_get_thread_ident();
  }

  void give_back() {
    if (is_mine()) holder_ = 0, PyThread_release_lock(lock_);
  }

  // The thread that held the lock does not exist in a forked child.
  void forget_holder() { holder_ = 0, lock_ = PyThread_allocate_lock(); }

  static void enter(nb::pointer_and_handle<Turn> self) {
    if (!self.p->is_mine()) {
      self.p->take();
      if (!self.p->barred) return;
      self.p->give_back();
    }
    self.h.attr("refuse")();
  }

  static void exit(nb::pointer_and_handle<Turn> self, nb::handle, nb::handle error, nb::handle) {
    const auto give_back = [](Turn* turn) { turn->give_back(); };
    const std::unique_ptr<Turn, decltype(give_back)> held(self.p, give_back);
    if (error.is_none() && !self.p->barred) return;
    self.p->barred = true;  // and stays so if `ended` is itself interrupted
    self.h.attr("ended")(error);
  }

  bool barred = false;

 private:
  // Whether it got the lock.
  bool wait_until_signalled() {
    const nb::gil_scoped_release unlocked;
    return PyThread_acquire_lock_timed(lock_, -1, 1) == PY_LOCK_ACQUIRED;
  }

  PyThread_type_lock lock_ = PyThread_allocate_lock();
  unsigned long holder_ = 0;
};

}  // namespace p2ptree
