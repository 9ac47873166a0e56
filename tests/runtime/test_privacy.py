"""Another user can neither join a job nor keep it from starting, and a malformed message is harmless."""

import multiprocessing
import os
import socket
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
from ranks import run_ranks

import p2ptree
from p2ptree.runtime import rendezvous

OWNER, NOBODY = os.geteuid(), 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can play a second user")


def listening_address(name):
    prefix = f"@{rendezvous.address_prefix(name, user=OWNER)}"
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


def answer_to(name, message, descriptors):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(30)
        connection.connect(listening_address(name))
        try:
            socket.send_fds(connection, [message], descriptors)
            return connection.recv(4096)
        except ConnectionError:
            return b""


@needs_root
def test_another_user_cannot_join():
    def work(name, rank, size):
        def stranger(*_):
            os.setuid(NOBODY)
            return answer_to(name, msgspec.json.encode(rendezvous.Hello(1, 2, False)), [0])

        if rank == 1:
            assert run_ranks(stranger, 1) == [b""]
        return sum_of_ranks(name, rank)

    assert run_ranks(work, 2) == [[3, 3, 3]] * 2


@needs_root
def test_another_users_listener_is_told_nothing_and_stops_nothing():
    squatting = multiprocessing.get_context("fork").Barrier(3)

    def work(name, index, size):
        if index < 2:
            squatting.wait(30)
            return sum_of_ranks(name, index)
        address = f"\0{rendezvous.address_prefix(name, OWNER)}0"
        os.setuid(NOBODY)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            listener.settimeout(30)
            squatting.wait(30)
            return listener.accept()[0].recv(4096)

    assert run_ranks(work, 3) == [[3, 3, 3], [3, 3, 3], b""]


def test_what_is_not_a_greeting_is_dropped():
    hello = msgspec.json.encode(rendezvous.Hello(1, 2, False))

    def work(name, rank, size):
        if rank == 1:
            for message, descriptors in (
                (b"hello", [0]),
                (hello, []),
                (hello.replace(b"1", b'"1"', 1), [0]),
                (hello[:-1] + b" " * rendezvous.MAX_MESSAGE_BYTES + b"}", [0]),
                (msgspec.json.encode(rendezvous.Failure("stop", [0])), []),
            ):
                assert answer_to(name, message, descriptors) == b""
        return sum_of_ranks(name, rank)

    assert run_ranks(work, 2) == [[3, 3, 3]] * 2


def test_a_second_job_of_the_same_name_is_refused_while_the_first_is_starting():
    def work(name, rank, size):
        if rank == 1:
            listening_address(name)
            with pytest.raises(p2ptree.InputError, match="another job named"):
                p2ptree.Communicator(name, 0, 2)
        return sum_of_ranks(name, rank)

    assert run_ranks(work, 2) == [[3, 3, 3]] * 2


def test_the_jobs_memory_has_no_name_and_is_its_users_alone():
    with p2ptree.Communicator(f"private-{os.getpid()}", 0, 1):
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        (memory,) = (link.stat() for link in links if "memfd:p2ptree" in os.readlink(link))
    assert (memory.st_nlink, memory.st_mode & 0o777) == (0, 0o600)
