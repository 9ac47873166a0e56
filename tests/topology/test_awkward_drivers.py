"""The probe against scripted answers that the virtual GPUs' well-behaved driver does not give."""

from types import SimpleNamespace

import pynvml
import pytest
from topology_samples import label_rows

from p2ptree import InputError
from p2ptree.topology import Gpu
from p2ptree.topology.observation import Claim, Witness
from p2ptree.topology.probe import live, nvml, probe, probe_cards
from p2ptree.topology.probe.cuda import CudaView

BUS_IDS = ["000000AB:17:00.0", "000000AB:3B:00.0", "000000AB:AF:00.0"]


def failing(code):
    def call(*arguments):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def driver(monkeypatch):
    """Three GPUs of which NVML gives only the identities. Calling it adds answers. A handle is an index."""

    def answer(**queries):
        for name, function in queries.items():
            monkeypatch.setattr(pynvml, name if name.startswith("nvml") else f"nvmlDevice{name}", function)

    answer(**{name: failing(nvml.NOT_SUPPORTED) for name in dir(pynvml) if name.startswith("nvmlDevice")})
    answer(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        GetCount=lambda: 3,
        GetHandleByIndex=lambda index: index,
        GetUUID=lambda gpu: f"GPU-{gpu}abc",
        GetPciInfo=lambda gpu: SimpleNamespace(busId=BUS_IDS[gpu]),
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return answer


def test_every_query_may_be_unsupported_or_absent(driver, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceGetGpuMaxPcieLinkGeneration")
    topology = probe(passive=True)
    assert label_rows(topology) == ["X PHB PHB", "PHB X PHB", "PHB PHB X"]
    assert topology.gpu(1).bus_id == "00ab:3b:00.0"
    assert {(pair.p2p, pair.evidence) for pair in topology.pairs} == {(False, "assumed")}


def test_lost_gpu_that_still_gives_a_handle(driver):
    driver(GetUUID=lambda gpu: failing(nvml.GPU_IS_LOST)() if gpu == 1 else f"GPU-{gpu}abc")
    topology = probe(passive=True)
    assert topology.devices == (0, 2)
    assert any("cannot open nvidia-smi's GPU 1" in note for note in topology.notes)


def test_sleeping_links_to_a_switch_with_junk_for_an_address(driver):
    def fields(gpu, wanted):
        ((field, link),) = wanted
        value = SimpleNamespace(uiVal={0: 1, 2: 2, 3: 0}.get(link))  # active, asleep, inactive
        return [
            SimpleNamespace(
                nvmlReturn=0 if field == 165 and link in (0, 2, 3) else 3, valueType=1, value=value
            )
        ]

    driver(
        GetFieldValues=fields,
        GetNvLinkRemoteDeviceType=lambda gpu, link: 2,
        GetNvLinkRemotePciInfo=lambda gpu, link: b"\xff".decode(),
    )
    topology = probe(passive=True)
    assert (topology.nvswitch, topology.pair(0, 2).link) == (True, "NV2")
    assert (topology.gpu(0).nvlinks_up, topology.gpu(0).nvlinks_down) == (2, 1)


def test_links_to_a_cpu_or_a_hidden_gpu_join_no_pair(driver):
    driver(
        GetNvLinkState=lambda gpu, link: link < 2,
        GetNvLinkRemoteDeviceType=lambda gpu, link: link,
        GetNvLinkRemotePciInfo=lambda gpu, link: SimpleNamespace(busId="00000006:00:00.0"),
    )
    assert not any(pair.nvlinks for pair in probe(passive=True).pairs)


def test_refused_reads_in_one_direction(driver):
    driver(GetP2PStatus=lambda source, target, kind: int((source, target, kind) == (2, 0, 0)))
    topology = probe(passive=True)
    assert topology.pair(0, 1).p2p
    assert (topology.pair(0, 2).p2p, topology.pair(0, 2).one_way, topology.pair(0, 2).refusal) == (
        False,
        (0, 2),
        "CNS",
    )


def test_cuda_without_nvml(driver, monkeypatch):
    driver(nvmlInit=failing(nvml.LIBRARY_NOT_FOUND))
    gpus = (Gpu(0, bus_id="00ab:af:00.0"), Gpu(1, bus_id="00ab:17:00.0"))
    claims = (Claim(0, 1, True, Witness.CUDA), Claim(1, 0, True, Witness.CUDA))
    monkeypatch.setattr(live, "cuda_view", lambda: CudaView(gpus, claims))
    topology = probe()
    assert (topology.numbering, topology.pair(0, 1).p2p) == ("cuda", True)
    assert any("NVML does not start" in note for note in topology.notes)


def test_cards_that_nvml_lacks_or_that_repeat(driver):
    driver(GetP2PStatus=lambda source, target, kind: 0)
    topology = probe_cards(["00ab:af:00.0", "GPU-0abc", "GPU-elsewhere", "GPU-2abc"])
    assert [gpu.smi_index for gpu in topology.gpus] == [2, 0, None, 2]
    assert [(pair.a, pair.b) for pair in topology.pairs if pair.p2p] == [(0, 1), (1, 3)]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (nvml.LIBRARY_NOT_FOUND, "no NVIDIA driver"),
        (nvml.VERSION_MISMATCH, "Reboot"),
        (nvml.NO_PERMISSION, "does not answer"),
    ],
)
def test_no_driver(driver, code, words):
    driver(nvmlInit=failing(code))
    with pytest.raises(InputError, match=words):
        probe(passive=True)


def test_every_gpu_hidden(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="hides every GPU"):
        probe(passive=True)
