"""Whole jobs, under the launchers that users have."""

import sys

import pytest
import virtual
from support import REPO
from trainers import JOBS, isolated, mpiexec, run, torchrun

DDP_IMPORTS = "torch._dynamo.backends.debugging, torch._inductor.compile_fx"


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_ddp_trains_as_on_gloo(ranks):
    imports = DDP_IMPORTS if ranks > 2 else None  # a forked rank skips the interpreter's shutdown
    assert "all passed" in run(torchrun(ranks, JOBS / "ddp_job.py", shared_imports=imports))


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_fsdp_hsdp_and_tensor_parallelism_train_as_on_gloo(ranks):
    imports = "torch._dynamo, torch.distributed.fsdp, torch.distributed.tensor.parallel"
    assert "all passed" in run(torchrun(ranks, JOBS / "sharded_job.py", shared_imports=imports))


def test_two_machines_give_exact_results_and_send_each_byte_once():
    assert run([sys.executable, JOBS / "two_machines.py"]).count("arrays received and sent") == 3


def test_ranks_exit_after_the_other_machine_dies_or_the_link_is_cut():
    assert run([sys.executable, JOBS / "lost_machine.py"]).count("exited after the loss") == 2


def test_mpi_on_one_two_and_three_machines():
    assert run(mpiexec(5, JOBS / "mpi_job.py")).count("passed on") == 3


def test_mpi_carries_gpu_arrays_on_one_and_two_machines():
    ran = virtual.run("dgx1-v100", isolated(mpiexec(3, JOBS / "mpi_gpu_job.py")), timeout=500)
    assert ran.stdout.count("passed") == 3


def test_some_of_torchs_own_tests_pass_without_gloo():
    output = run([sys.executable, REPO / "tools" / "torch_suite.py", "-k", "test_all_reduce_full_group"])
    assert "4 passed" in output and "'by p2ptree'" in output
