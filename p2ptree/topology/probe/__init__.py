"""This machine, as NVML, sysfs and CUDA describe it.

`p2ptree.topology.probe` is always this package. The function is `p2ptree.probe`, or `probe` in here.
"""

from p2ptree.topology.probe.live import probe, probe_cards

__all__ = ["probe", "probe_cards"]
