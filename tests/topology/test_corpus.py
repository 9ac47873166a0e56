"""Real inputs from public reports, against their recorded answers."""

import json
import re

import pytest
from support import SHARED, needs_corpus
from topology_samples import DAMAGE, access_rows, label_rows, matrix_text

from p2ptree import InputError
from p2ptree.topology import load, parse

CORPUS = SHARED / "topologies"
ENTRIES = json.loads((CORPUS / "expected.json").read_text()) if CORPUS.is_dir() else []
READABLE = [entry for entry in ENTRIES if "refuse" not in entry]
# The words in which each recorded reason for a refusal appears in the message.
REASONS = {
    "two different matrices": "two different matrices",
    "cut: 16": "cut: 16 GPU columns, 5 rows",
    "cut: GPUs": "cut: GPUs 2-6 are left out",
    "unknown link label": "unknown link label HT",
    "no matrix": "no matrix",
    "a topo -p2p": "no link types",
    "an NCCL graph": "NCCL graph file",
    "no <gpu>": "GPUs cannot be told from other devices",
}

pytestmark = needs_corpus


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["file"])


def text_of(entry):
    """The file. A `topo -p2p` matrix is no machine alone, so it gets a plain `topo -m` one."""
    text = (CORPUS / entry["file"]).read_text()
    if entry["file"].endswith(".p2p.txt"):
        count = entry["gpus"]
        text = matrix_text([["X" if a == b else "PHB" for b in range(count)] for a in range(count)]) + text
    return text


@each(READABLE)
def test_is_read_right(entry):
    topology = parse(text_of(entry))
    assert topology.devices == tuple(entry.get("indices", range(entry["gpus"])))
    if "links" in entry:
        assert label_rows(topology) == entry["links"]
    if "p2p" in entry:
        assert access_rows(topology) == entry["p2p"]
        assert {pair.evidence for pair in topology.pairs} == {"reported"}
    elif "simplep2p" not in entry["file"]:
        assert {pair.evidence for pair in topology.pairs} <= {"assumed"}
    assert parse(json.dumps(topology.to_dict())) == topology


@each([entry for entry in ENTRIES if "refuse" in entry])
def test_is_refused_for_the_recorded_reason(entry):
    (words,) = (words for start, words in REASONS.items() if entry["refuse"].startswith(start))
    with pytest.raises(InputError, match=re.escape(words)):
        load(CORPUS / entry["file"])


@each([entry for entry in READABLE if "with" in entry])
def test_merges_with_its_matrix_in_either_order(entry):
    (matrix,) = (other for other in ENTRIES if other["file"] == entry["with"])
    topology = load(CORPUS / entry["file"], CORPUS / entry["with"])
    assert topology == load(CORPUS / entry["with"], CORPUS / entry["file"])
    assert label_rows(topology) == matrix["links"]
    if "p2p" in entry:
        assert access_rows(topology) == entry["p2p"]
    assert not [note for note in topology.notes if "contradict" in note]


@each([entry for entry in READABLE if entry["file"].endswith(".txt")])
def test_damage_changes_nothing(entry):
    text = text_of(entry)
    topology = parse(text)
    assert [name for name, damage in DAMAGE.items() if parse(damage(text)) != topology] == []


def test_corrupt_pair_is_kept():
    pair = load(CORPUS / "evidence/4090-pair-corrupt.simplep2p.txt").pair(0, 1)
    assert (pair.p2p, pair.evidence, pair.corrupt) == (False, "verified", True)


@pytest.mark.parametrize(
    ("name", "nvswitch"),
    [
        ("a100-4-of-8-nvswitch", True),
        ("a800-8gpu-crlf", True),
        ("gb200-ansi-empty-affinity", True),
        ("c4140-nv2-mesh", False),
        ("polaris-a100-nv4", False),
        ("h200-nvl-two-4way-islands", False),
    ],
)
def test_switch_is_told_from_mesh(name, nvswitch):
    assert load(CORPUS / f"matrix/{name}.txt").nvswitch is nvswitch
