"""The one message between machines that is not an array."""

import msgspec
import numpy as np
import pytest

from p2ptree.runtime.cluster.leaders import Alarm


def test_the_longest_alarm_fits():
    alarm = Alarm.unpacked(Alarm("\U0001f600" * 5000, list(range(10**6, 10**6 + 5000))).packed())
    assert alarm.reason[0] == "\U0001f600" and alarm.blamed[0] == 10**6


@pytest.mark.parametrize(
    "data",
    [b"", msgspec.msgpack.encode(["died", [-9]]), msgspec.msgpack.encode(["é", [1]]).replace(b"\xa9", b"\0")],
)
def test_a_damaged_alarm_is_no_alarm(data):
    assert Alarm.unpacked(np.frombuffer(len(data).to_bytes(2) + data, np.uint8)) is None
