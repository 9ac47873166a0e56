"""Another user can neither join a job nor keep it from starting, and a malformed message is harmless."""

import os
import socket
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
from ranks import run_ranks

import p2ptree
from p2ptree.runtime.membership import joining, lifelines
from p2ptree.runtime.membership.failure import MAX_MESSAGE_BYTES, Failure

OWNER, NOBODY = os.geteuid(), 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can play a second user")


def listening_address(name):
    prefix = f"@{joining.address_prefix(name, user=OWNER)}"
    for _ in range(2000):
        for word in Path("/proc/net/unix").read_text(errors="replace").split():
            if word.startswith(prefix):
                return "\0" + word[1:]
        time.sleep(0.01)
    raise AssertionError("the job's listener never appeared")


def sum_of_ranks(name, rank):
    with p2ptree.Communicator(name, rank, 2, timeout=30) as comm:
        array = np.full(3, rank + 1.0)
        comm.all_reduce(array)
        return array.tolist()


def hello(size=2):
    return msgspec.msgpack.encode(joining.Hello(1, size, False, 30, 30, joining.PROTOCOL))


def answer_to_a_pretended_rank_1(name, message, descriptors):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{joining.address_prefix(name, OWNER)}1-{os.urandom(8).hex()}")
        listener.listen()
        listener.settimeout(30)
        return answer_to(listener.accept()[0], message, descriptors)


def answer_to(connection, message, descriptors):
    with connection:
        connection.settimeout(30)
        try:
            socket.send_fds(connection, [message], descriptors)
            return connection.recv(4096)
        except ConnectionError:
            return b""


@needs_root
@pytest.mark.parametrize("first", [0, 1])
def test_another_user_who_dials_a_rank_is_told_nothing_and_stops_nothing(first):
    def work(name, rank, size):
        def stranger(*_):
            os.setuid(NOBODY)
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            connection.connect(listening_address(name))
            return answer_to(connection, msgspec.msgpack.encode(Failure("died", [0])), [])

        if rank != first:
            assert run_ranks(stranger, 1) == [b""]
        return sum_of_ranks(name, rank)

    assert run_ranks(work, 2) == [[3, 3, 3]] * 2


@needs_root
def test_another_user_cannot_join():
    def work(name, rank, size):
        def stranger(*_):
            os.setuid(NOBODY)
            return answer_to_a_pretended_rank_1(name, hello(), [socket.socket(socket.AF_UNIX).detach()])

        if rank == 1:
            assert run_ranks(stranger, 1) == [b""]
        return sum_of_ranks(name, rank)

    assert run_ranks(work, 2) == [[3, 3, 3]] * 2


def test_what_is_not_a_greeting_is_dropped():
    def work(name, rank, size):
        if rank == 1:
            lifeline = [socket.socket(socket.AF_UNIX).detach()]
            for message, descriptors in (
                (b"hello", lifeline),
                (hello(), []),
                (hello(size="2"), lifeline),
                (hello(size="2" * MAX_MESSAGE_BYTES), lifeline),
                (msgspec.msgpack.encode(Failure("died", [0])), []),
            ):
                assert answer_to_a_pretended_rank_1(name, message, descriptors) == b""
        return sum_of_ranks(name, rank)

    assert run_ranks(work, 2) == [[3, 3, 3]] * 2


def test_two_jobs_of_one_name_that_start_together_both_end():
    def work(name, index, size):
        if index:
            listening_address(name)
        with pytest.raises(p2ptree.InputError, match="another job named"):
            p2ptree.Communicator(name, 0, 2)

    run_ranks(work, 2)


def test_the_jobs_memory_has_no_name_and_is_its_users_alone(monkeypatch):
    files, mapping = [], lifelines.Mapping
    monkeypatch.setattr(lifelines, "Mapping", lambda fd, n: files.append(os.fstat(fd)) or mapping(fd, n))
    with p2ptree.Communicator(f"private-{os.getpid()}", 0, 1) as comm:
        comm.empty(1)
    assert [(file.st_nlink, file.st_mode & 0o777) for file in files] == [(0, 0o600)] * 2
