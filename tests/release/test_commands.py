"""The commands, flags, exit statuses and JSON keys of release 0.1.0. Additions do not fail these."""

import io
import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import p2ptree

SAVED = Path(__file__).resolve().parent / "saved"
MACHINES = """dgx1-v100 dgx1-p100 dgx2 dgx-a100 dgx-h100 nvl72 a100x4-nv4 a100-pcie-x8-nv12-pairs
    a100-pcie-x8-nv12-pairs-intel-switch pcie4-x8-two-switches pcie-x16 rtx3090x3-one-bridge
    rtx3090x4-nv4-pairs rtx4090x2 rtx4090x3 rtx4090x4 k80x4 caffe-4gpu"""
CHECKS = """driver lost-gpus visible-devices fabric-manager cuda device-order peer-access peer-data allreduce
    iommu acs bar1 peer-slots ipc hidden-peers shared-memory pcie-link nvlink peer-speed mig wsl
    virtual-machine"""
SHARED = "dgx1-v100 --devices 4,0-1 --gpu V100 --p2p-level PXB"
PLAN = (
    "format version algorithm devices trees one_shot peers hybrid algbw_bytes_per_s bound_bytes_per_s prices"
)
FORECAST = f"{PLAN} numbering limit predictions fallbacks advice"
FIGURES = "time_s algbw_bytes_per_s busbw_bytes_per_s wrong"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Does what `python -m p2ptree` does, in this process, and gives the output: parsed, with --json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("P2PTREE_P2P_LEVEL", raising=False)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["p2ptree", *shlex.split(line)])
        found = 0
        try:
            runpy.run_module("p2ptree", run_name="__main__")
        except SystemExit as ended:
            found = ended.code or 0
        out, err = capsys.readouterr()
        assert found == status and (err if status == 2 else out), out + err
        return json.loads(out) if "--json" in line and status != 2 else out

    return run


def has(documents, keys):
    documents = documents if isinstance(documents, list) else [documents]
    assert documents and all(document.keys() >= set(keys.split()) for document in documents)


def test_help_version_and_bad_usage(run):
    for command in ("", "report", "plan", "pick", "bench", "check", "doctor", "machines"):
        run(f"{command} --help")
    run("-h")
    subprocess.run([Path(sys.executable).with_name("p2ptree"), "--version"], check=True, timeout=120)
    for line in ("no-such-command", "report no-such-file", "plan dgx1-v100 --no-such-flag"):
        run(line, status=2)


def test_machines(run):
    listed = run("machines --json")["machines"]
    has(listed, "name description")
    assert {machine["name"] for machine in listed} >= set(MACHINES.split())
    assert "dgx2" in run("machines")


def test_report(run, monkeypatch):
    report = run(f"report {SHARED} --json --output a.svg --output a.html --output a.json --output a.txt")
    has(report, "format version gpus pairs name numbering notes nvswitch pairing plan findings")
    has(report["pairing"], PLAN)
    has(report["plan"], FORECAST)
    has(report["findings"], "kind text commands")
    assert "assumed" in {finding["kind"] for finding in report["findings"]}
    assert json.loads(Path("a.json").read_text()) == report and tuple(p2ptree.load("a.json").devices) == (
        0,
        1,
        4,
    )
    assert "<svg" in Path("a.svg").read_text() and "<html" in Path("a.html").read_text()
    assert Path("a.txt").read_text()

    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO((SAVED / "every-key.topology.json").read_bytes()))
    )
    assert {finding["kind"] for finding in run("report - --json")["findings"]} >= {"fault", "no P2P", "note"}
    monkeypatch.setenv("P2PTREE_P2P_LEVEL", "LOC")
    assert not any(pair["p2p"] for pair in run("report a.json --json")["pairs"])


def test_plan(run):
    plan = run(f"plan {SHARED} --algorithm forest --size 1.5G --hybrid --output plan.json --json")
    has(plan, FORECAST)
    has(plan["limit"], "wire description")
    has(plan["predictions"], "bytes time_s algorithm")
    assert plan["hybrid"] and plan["devices"] == [4, 0, 1] and plan["predictions"][0]["bytes"] == 3 << 29
    assert json.loads(Path("plan.json").read_text()) == plan and p2ptree.load_plan("plan.json").hybrid
    assert run("plan rtx4090x3 --algorithm pairing --size 512K --json")["algorithm"] == "pairing"
    assert run("plan rtx4090x3 --algorithm auto --devices 1 --json")["limit"] is None
    run("plan rtx4090x2 --size 64M")


def test_pick(run):
    choices = run(f"pick 2 {SHARED} --top 2 --json")["choices"]
    has(choices, "devices algbw_bytes_per_s environment")
    has(choices[0]["environment"], "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER")
    assert len(choices) == 2 and choices[0]["devices"] == [0, 4]
    has(run(f"pick 2 {SAVED}/every-key.topology.json --json")["choices"], "uuids")
    assert "CUDA_VISIBLE_DEVICES=0,4" in run(f"pick 2 {SHARED}").splitlines()[-1]


def test_bench(run):
    short = "-b 8 -e 1K -f 8 -g 3 -w 1 -n 2 -c 1 -d half -o avg -T 60"
    long = "--minbytes 8 --maxbytes 512 --stepfactor 8 --ngpus 3 --warmup_iters 1 --iters 2 --check 1"
    for flags in (short, f"{long} --datatype float16 --op avg --timeout 60"):
        rows = run(f"bench {SHARED} {flags} --engine cpu --algorithm pairing --json")["rows"]
        has(rows, f"bytes count type op out_of_place {FIGURES}")
        has(rows[0]["out_of_place"], FIGURES)
        assert [(row["bytes"], row["count"], row["wrong"]) for row in rows] == [
            (n, n // 2, 0) for n in (8, 64, 512)
        ]
    once = "bench rtx4090x2 --engine auto -w 0 -n 1 -b 8"
    for flag in ("-i", "--stepbytes"):
        rows = run(f"{once} -e 24 {flag} 8 -c 0 --json")["rows"]
        assert [(row["bytes"], row["wrong"]) for row in rows] == [(8, None), (16, None), (24, None)]
    for name in ("bfloat16", "float", "double", "int8", "uint8", "int32", "int64", "float32"):
        run(f"{once} -e 8 -d {name}")
    for op in ("sum", "prod", "min", "max"):
        assert "#wrong" in run(f"{once} -e 8 -o {op}")
    assert len(run(f"{once} -e 8 -d all -o all --json")["rows"]) >= 40


def test_bench_beside_gloo(run):
    (row,) = run("bench rtx4090x2 -g 1 -e 8 -n 1 --compare gloo --json")["rows"]
    has(row["compare"], FIGURES)
    assert "nccl" in run("bench --help")  # which needs real GPUs


def test_check(run):
    result = run(f"check {SHARED} -g 2 --engine cpu -T 60 --json")
    has(result, "engine devices remark failed cases")
    has(result["cases"], "devices p2p algorithm status failure bytes broken_edges command")
    assert result["failed"] == 0 and {case["status"] for case in result["cases"]} == {"ok"}
    (case,) = run("check rtx3090x3-one-bridge --ngpus 3 --timeout 60 --case 2,0,1/off/pairing --json")[
        "cases"
    ]
    assert (case["devices"], case["p2p"], case["algorithm"]) == ([2, 0, 1], "off", "pairing")
    run(case["command"].removeprefix("p2ptree "))
    run("check rtx3090x3-one-bridge --case 0,1/found/auto")


def test_doctor(run):
    result = run(f"doctor {SHARED} --passive --timeout 20 --fail-on fault --json")
    has(result, "status numbering driver_version identities findings")
    has(result["identities"], "gpu cuda_ordinal smi_index bus_id uuid name hidden")
    has(result["findings"], "check status gpus cause evidence remedy commands")
    assert {finding["check"] for finding in result["findings"]} >= set(CHECKS.split())
    run("doctor dgx1-v100 --fail-on warning")
    run("doctor dgx1-v100 --fail-on unknown", status=1)
    result = run(f"doctor {SAVED}/report.json --expect {SAVED}/dgx1.topology.json --json", status=1)
    assert result["status"] == "fault"
    assert ("expected", "fault") in {(finding["check"], finding["status"]) for finding in result["findings"]}
