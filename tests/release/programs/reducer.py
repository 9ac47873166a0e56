"""Runs the saved plans in one process: on the CPU, or with the argument `cuda` on GPUs."""

import sys
from pathlib import Path

import numpy as np
from bits import LARGE, SMALL, Digests, gradients, messages, rough, show, strided

import p2ptree

SAVED = Path(__file__).parent.parent / "saved"
ON_GPUS = sys.argv[1:] == ["cuda"]
if ON_GPUS:
    import cupy


def placed(array, device):
    if array is None or not ON_GPUS:
        return array
    with cupy.cuda.Device(device):
        return cupy.asarray(array)


def digests_of(reducer, devices, every_type):
    digests, size = [Digests() for _ in devices], len(devices)

    def inputs(count, name="float32", first=0):
        return [placed(rough(first + at, count, name), device) for at, device in enumerate(devices)]

    def note(case, *lists):
        for digest, *arrays in zip(digests, *lists, strict=True):
            digest.add(case, *arrays)

    for name, count, ops in messages(huge=every_type):
        if not every_type and name not in ("bfloat16", "float32"):
            continue
        for turn, op in enumerate(ops if every_type else ops[:2]):
            everywhere, at_root = inputs(count, name), inputs(count, name)
            reducer.all_reduce(everywhere, op)
            reducer.reduce(at_root, op, root=(turn + 1) % size)
            note(f"all_reduce {count} {name}", everywhere)
            note(f"reduce {count}", at_root)
        copied = inputs(count, name)
        reducer.broadcast(copied, size - 1)
        note("broadcast", copied)
    for count in (SMALL, LARGE):
        arrays, outs = inputs(count), [inputs(count, first=10) for _ in range(3)]
        reducer.all_reduce(arrays=arrays, op="avg", out=outs[0], streams=None)
        reducer.reduce(arrays=arrays, op="sum", out=outs[1], streams=None, root=size - 1)
        reducer.broadcast(arrays=arrays, root=size // 2, out=outs[2], streams=None)
        note("out", arrays, *outs)
        reducer.all_reduce([strided(array) for array in arrays])
        reducer.reduce([array[::3] for array in arrays], "sum", [out[::3] for out in outs[0]])
        reducer.broadcast([array[1::5] for array in arrays])
        note("strided", arrays, outs[0])
    lists = [[placed(own, device) for own in gradients(at)] for at, device in enumerate(devices)]
    note("average", *zip(*reducer.average(lists=lists), strict=True))
    reducer.synchronize()
    return digests


def use_the_gpus():
    probed = p2ptree.probe()
    assert probed.numbering == "cuda" and probed.pair(0, 1).p2p and probed.pair(0, 1).evidence == "reported"
    assert not p2ptree.probe("LOC").pair(0, 1).p2p
    assert p2ptree.probe(p2p_level="NVL", passive=True).numbering == "nvidia-smi"

    arrays = [placed(np.ones(9, np.float32), device) for device in (0, 1, 0)]
    p2ptree.all_reduce(arrays)
    assert (arrays[2].get() == 3).all()
    streams = []
    for device in (0, 1):
        with cupy.cuda.Device(device):
            streams.append(cupy.cuda.Stream())
    with p2ptree.Reducer(devices=[0, 1], verify=False) as reducer:
        reducer.all_reduce(arrays[:2], "sum", None, streams)
        reducer.reduce(arrays[:2], streams=[stream.ptr for stream in streams], root=1)
        reducer.broadcast(arrays[:2], 1, streams=streams)
    assert (arrays[0].get() == 12).all()


results = []
machine = p2ptree.load(SAVED / "dgx1.topology.json")
for name in ("pairing", "forest", "hybrid", "one-shot"):
    plan = p2ptree.load_plan(SAVED / f"{name}.plan.json", machine)
    with p2ptree.Reducer(plan=plan, timeout=120) as reducer:
        results += ({name: own} for own in digests_of(reducer, plan.devices, every_type=name == "hybrid"))
if ON_GPUS:
    use_the_gpus()
else:
    for size in (2, 3, 5):
        with p2ptree.Reducer() as reducer:
            results += (
                {f"{size} host arrays": own} for own in digests_of(reducer, range(size), every_type=size == 3)
            )
show(results)
