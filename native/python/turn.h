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

  // `self` is this object as Python sees it.
  void enter(nb::handle self) {
    if (!is_mine()) {
      take();
      if (!barred) return;
      give_back();
    }
    self.attr("refuse")();
  }

  void exit(nb::handle self, nb::handle error) {
    const auto give_back = [](Turn* turn) { turn->give_back(); };
    const std::unique_ptr<Turn, decltype(give_back)> held(this, give_back);
    if (error.is_none() && !barred) return;
    barred = true;  // and stays so if `ended` is itself interrupted
    self.attr("ended")(error);
  }

  // As `with self: act()`.
  template <class Act>
  void hold(nb::handle self, Act act) {
    enter(self);
    try {
      act();
    } catch (const nb::python_error& error) {
      exit(self, error.value());
      throw;
    } catch (const std::exception& error) {
      exit(self, nb::handle(PyExc_RuntimeError)(error.what()));
      throw;
    }
    exit(self, nb::none());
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
