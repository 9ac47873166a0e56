"""What happens to the errors of things that are dropped without being closed."""

import subprocess
import sys

import pytest

DROPPED = """
import p2ptree
from p2ptree.runtime.membership import lifetime

class Owner: ...

class Failed:
    uses_gpus = {uses_gpus}

    def close(self, abandon):
        raise p2ptree.PeerError("rank 1 died")

lifetime.keep(Owner(), Failed())
"""


@pytest.mark.parametrize("uses_gpus", [False, True])
def test_the_error_of_a_collected_owner_fails_the_exit(uses_gpus):
    command = [sys.executable, "-c", DROPPED.format(uses_gpus=uses_gpus)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr == "p2ptree: a call failed and nobody was told: PeerError: rank 1 died\n"
