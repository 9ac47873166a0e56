"""The one message between machines that is not an array."""

import msgspec
import numpy as np
import pytest

from p2ptree.runtime.membership.failure import MAX_MESSAGE_BYTES, Failure
from p2ptree.runtime.membership.leaders import Alarm


@pytest.mark.parametrize("character", ["a", "\U0001f600", "\ud800"])
def test_the_longest_alarm_fits_the_buffer_that_awaits_it(character):
    failure = Failure("failed", [*range(2**40, 2**40 + 5000)], character * 5000, 1e9)
    packed = Alarm(failure, 2**62).packed()
    assert packed.size == MAX_MESSAGE_BYTES
    heard = Alarm.unpacked(packed).failure
    assert heard.ranks[0] == 2**40 and heard.detail[:400] == character.encode(errors="replace").decode() * 400


SOUND = msgspec.msgpack.encode(Alarm(Failure("failed", [9], "é")))


def unpacked(data):
    return Alarm.unpacked(np.frombuffer(len(data).to_bytes(2) + data, np.uint8))


@pytest.mark.parametrize(
    "data", [b"", SOUND[:-3], SOUND.replace(b"\x91\x09", b"\x91\xf7"), SOUND.replace("é".encode(), b"\xc3\0")]
)
def test_a_damaged_alarm_is_no_alarm(data):
    assert unpacked(SOUND).failure.ranks == [9]
    assert unpacked(data) is None
