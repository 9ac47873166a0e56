# It needs GPUs: test_virtual_machines.py runs it on virtual ones, and tools/gpu-acceptance on real ones.
collect_ignore = ["test_any_gpus.py"]
