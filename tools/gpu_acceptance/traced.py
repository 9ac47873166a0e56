"""Runs a module so that SIGTERM first prints where every thread is, even one that is stuck in the driver."""

import faulthandler
import os
import runpy
import signal
import sys

if __name__ == "__main__":
    del sys.argv[0]
    if sys.argv[0] == "pytest":  # it prints its failures only at the end, or after Ctrl-C
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    faulthandler.register(signal.SIGTERM, os.dup(2), chain=True)  # pytest captures descriptor 2 itself
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
