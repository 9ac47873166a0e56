"""The launcher, and what CUDA and NVML say of the machine that it describes."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest
import virtual

import p2ptree


def probed():
    return p2ptree.probe().to_dict()


@pytest.mark.parametrize("name", ["dgx1-v100", "dgx-h100", "caffe-4gpu"])
def test_probing_gives_back_the_machine(name):
    def links(machine):
        return [(pair["a"], pair["b"], pair["link"], pair["p2p"]) for pair in machine["pairs"]]

    assert links(virtual.call(name, probed)) == links(p2ptree.machine(name).to_dict())


def nvml(query, index, *arguments):
    import pynvml

    pynvml.nvmlInit()
    try:
        return getattr(pynvml, f"nvmlDeviceGet{query}")(pynvml.nvmlDeviceGetHandleByIndex(index), *arguments)
    except pynvml.NVMLError as error:
        return f"error {error.value}"


def cuda():
    return ctypes.CDLL("libcuda.so.1")


def visible_cards():
    """NVML's index of each CUDA device, or CUDA's error."""
    count, text = ctypes.c_int(), ctypes.create_string_buffer(13)
    if error := cuda().cudaGetDeviceCount(ctypes.byref(count)):
        return error
    addresses, cards = [nvml("PciInfo", index).busId[4:].encode() for index in range(4)], []
    for device in range(count.value):
        cuda().cudaDeviceGetPCIBusId(text, len(text), device)
        cards.append(addresses.index(text.value))
    return cards


def cards_by_environment():
    """CUDA reads the environment once, so each is tried in a child that is forked before CUDA starts."""
    environments = [
        {"CUDA_VISIBLE_DEVICES": "2,0,9,1"},
        {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        {"CUDA_VISIBLE_DEVICES": ""},
        {"CUDA_VISIBLE_DEVICES": f"{nvml('UUID', 2)},{nvml('UUID', 0)[:12]}"},
    ]
    seen = []
    for environment in environments:
        with multiprocessing.get_context("fork").Pool(1, os.environ.update, [environment]) as child:
            seen.append(child.apply(visible_cards))
    return seen


def test_the_environment_chooses_and_orders_devices():
    seen = virtual.call("rtx4090x4", cards_by_environment, options="--cuda-order 1,0,3,2")
    assert seen == [[3, 1], [0, 1, 2, 3], 100, [2, 0]]


@pytest.mark.parametrize(
    ("option", "expected"), [("--mig", [0]), ("--no-fabric-manager", 802), ("--no-cuda-driver", 35)]
)
def test_enumeration(option, expected):
    assert virtual.call("rtx4090x4", visible_cards, options=option) == expected


def sick_machine():
    assert nvml("Name", 7) == "error 15"
    assert nvml("BoardId", 0) == "error 3"
    assert [nvml("NvLinkState", 0, link) for link in range(7)] == [0, 1, 1, 1, 1, 1, "error 2"]
    assert nvml("NvLinkState", 1, 0) == 0
    assert [(field.nvmlReturn, field.value.uiVal) for field in nvml("FieldValues", 2, [94, 1])] == [
        (0, 50),
        (3, 0),
    ]
    assert (nvml("CurrPcieLinkGeneration", 3), nvml("MaxPcieLinkGeneration", 3)) == (2, 3)
    assert (nvml("CurrPcieLinkWidth", 4), nvml("MaxPcieLinkWidth", 4)) == (4, 16)
    assert nvml("BAR1MemoryInfo", 5).bar1Total == 256 << 20 < nvml("BAR1MemoryInfo", 4).bar1Total
    assert nvml("VirtualizationMode", 0) == 1

    assert nvml("CurrPcieLinkGeneration", 0) == 1
    work = "import ctypes as c; l = c.CDLL('libcuda.so.1'); p = c.c_void_p(); l.cudaMalloc(c.byref(p), 4)\n"
    with subprocess.Popen(
        [sys.executable, "-c", work + "while 1: l.cudaMemset(p, 0, 4); l.cudaFree(None)"]
    ) as load:
        while nvml("CurrPcieLinkGeneration", 0) != 3:
            assert load.poll() is None
            time.sleep(0.01)
        load.kill()

    def use_wedged():
        cuda().cudaSetDevice(6)
        cuda().cudaDeviceSynchronize()

    stuck = threading.Thread(target=use_wedged, daemon=True)
    stuck.start()
    stuck.join(0.2)
    assert stuck.is_alive()


def test_faults_show_in_nvml():
    options = (
        "--lost 7 --unsupported GetBoardId --nvlinks-down 0:1 --pcie-replays 2:50 --slow-link 3:2 "
        "--narrow-link 4:4 --small-bar1 5 --vm --idle-gen1 0 --wedged 6"
    )
    virtual.call("dgx1-v100", sick_machine, options=options)


def test_a_users_sitecustomize_still_runs_and_nothing_heavy_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 42")
    source = "import sys, sitecustomize; print(sitecustomize.MINE, {'ctypes', 'cupy'} & set(sys.modules))"
    assert virtual.script("rtx4090x2", source, env={"PYTHONPATH": str(tmp_path)}).stdout == "42 set()\n"


def test_the_shared_page_needs_no_memfd_create_in_python():
    launcher = "import os; vars(os).pop('memfd_create', 0); from virtual_gpus.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        launcher,
        "rtx4090x2",
        "--",
        "sh",
        "-c",
        "readlink $VIRTUAL_GPUS_SHARED_PAGE",
    ]
    assert subprocess.check_output(command, text=True, timeout=240).startswith("/memfd:virtual-gpus-page")


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ("--corrupt 0,9", ["true"], "unknown device 9"),
        ("--corrupt 0", ["true"], "should look like A,B"),
        ("--unsupported Nonsense", ["true"], "no NVML query 'Nonsense'"),
        ("", [], "no command"),
        ("", ["no-such-program"], "cannot run 'no-such-program'"),
    ],
)
def test_bad_input(options, command, message):
    assert message in virtual.run("rtx4090x2", command, options=options, status=2).stderr
