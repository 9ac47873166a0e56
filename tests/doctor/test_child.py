"""The child processes: hangs, crashes, and what the doctor does after them."""

import os
import signal
import time

import pytest
from doctor_samples import alarms, findings, healthy, probed

from p2ptree.doctor import child, examination, trials
from p2ptree.doctor.child import Child
from p2ptree.doctor.facts import Passed, Step, Stop, Verdict
from p2ptree.errors import InputError

STEP = Step("pair", "waiting", (2, 5))


def outcome(ending, timeout_s=30):
    def work():
        yield STEP
        ending()

    with Child(work, timeout_s) as process:
        messages = list(process)
    assert not os.path.exists(f"/proc/{process.pid}")
    return messages


def raising(error):
    def ending():
        raise error

    return ending


def test_work_that_ends_well_gives_no_stop():
    assert outcome(lambda: None) == [STEP]


def test_a_hang_names_its_step():
    assert outcome(signal.pause, 1) == [STEP, Stop(STEP, "hung", "no answer in 1 s")]


@pytest.mark.parametrize(
    ("ending", "how", "detail"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "failed", "the process died (Killed)"),
        (lambda: os._exit(3), "failed", "the process died (exit status 3)"),
        (raising(RuntimeError("illegal\naddress \x1b[2J")), "failed", "illegal address \\x1b[2J"),
        (raising(InputError("out of memory")), "unable", "out of memory"),
    ],
)
def test_a_bad_end_is_reported(ending, how, detail):
    assert outcome(ending) == [STEP, Stop(STEP, how, detail)]


def test_a_child_that_outlives_its_kill_is_left_behind_holding_none_of_our_pipes(monkeypatch):
    def work():
        yield STEP
        time.sleep(60)

    reader, writer = os.pipe()
    with monkeypatch.context() as patch:
        patch.setattr(child, "_KILL_GRACE_S", 0.05)
        patch.setattr(os, "kill", lambda *_: None)
        with Child(work, 30) as process:
            assert next(iter(process)) == STEP
    try:
        os.close(writer)
        os.set_blocking(reader, False)
        assert os.read(reader, 1) == b""
        assert os.waitpid(process.pid, os.WNOHANG) == (0, 0)
    finally:
        os.close(reader)
        os.kill(process.pid, signal.SIGKILL)
        os.waitpid(process.pid, 0)


def test_pairs_go_on_after_a_crash_and_end_at_a_hang(monkeypatch):
    sound = healthy(probed("a100x4-nv4"))

    def pair_trials(pairs, timeout_s):
        for pair in pairs:
            yield Step("pair", f"sending {pair}", pair)
            if pair == (0, 2):
                os._exit(1)
            if pair == (1, 2):
                signal.pause()
            yield Verdict(pair)

    read = [sound.host, sound.driver, *sound.cards, *sound.links.values(), sound.cuda, sound.machine]
    monkeypatch.setattr(examination, "readings", lambda *_: read)
    monkeypatch.setattr(trials, "gpu_trials", lambda *_: map(Passed, sound.passed[:4]))
    monkeypatch.setattr(trials, "pair_trials", pair_trials)
    facts = examination.examine(None, None, False, 1.5, lambda line: None)
    assert list(facts.verdicts) == [(0, 1), (0, 3)]
    assert alarms(facts) == [("peer-data", "fault", [0, 2]), ("peer-data", "fault", [1, 2])]
    _, hang, rest = findings(facts, "peer-data")
    assert "no answer in 1.5 s" in hang["evidence"][0]
    assert (rest["status"], rest["evidence"]) == ("unknown", ["No verdict on pairs 1-3 and 2-3."])
    assert [findings(facts, check)[0]["status"] for check in ("ipc", "allreduce")] == ["unknown"] * 2


def test_nvml_is_under_the_deadline(monkeypatch, tmp_path):
    import pynvml

    monkeypatch.setattr(pynvml, "nvmlInit", signal.pause)
    facts = examination.examine(None, None, False, 1, lambda line: None, tmp_path)
    (driver,) = findings(facts, "driver")
    assert (driver["status"], driver["evidence"]) == ("fault", ["While starting NVML: no answer in 1 s."])
