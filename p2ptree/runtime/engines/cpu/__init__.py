"""The CPU engines: threads in one process, and shared memory among several."""
