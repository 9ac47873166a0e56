"""Runs torch's own distributed tests on the backend, and checks which allreduces reached the inner Gloo.

    .venv/bin/python tools/torch_suite.py [--ranks 3] [-k PART_OF_A_NAME]

The tests are those of torch.testing._internal.distributed.distributed_test, in torch's wheel. Gloo's
flight recorder lists what Gloo ran, by whatever route it came.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from collections import Counter
from pathlib import Path
from typing import Any

LEAST_PASSES = 66
NEEDS_OTHER_HARDWARE = re.compile("cuda|nccl|gpu|ucc", re.IGNORECASE)


def record_allreduces(ledger: Path) -> None:
    """Each rank appends to the ledger a word for each allreduce: whose it was, and whether rightly."""
    import torch
    import torch.distributed as dist

    from p2ptree.runtime import ALL_REDUCE, TYPE_NAMES, Endpoint
    from p2ptree.torch.group import P2ptreeGroup

    ours = {getattr(dist.ReduceOp, name) for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX")}
    counts: Counter[str] = Counter()

    def counting(owner: Any, name: str, kind_of: Any) -> None:
        original = getattr(owner, name)

        def counted(*arguments: Any, **keywords: Any) -> Any:
            counts[kind_of(*arguments)] += 1
            return original(*arguments, **keywords)

        setattr(owner, name, counted)

    def kind_of_call(group: object, tensors: Any, opts: Any = None) -> str:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        types = all(str(t.dtype).removeprefix("torch.") in TYPE_NAMES and not t.is_sparse for t in tensors)
        return "supported" if types and (opts is None or opts.reduceOp.op in ours) else "unsupported"

    counting(
        Endpoint, "collective", lambda _, kind, *rest: "by p2ptree" if kind == ALL_REDUCE else "other calls"
    )
    counting(Endpoint, "all_reduce_many", lambda *arguments: "by p2ptree")
    for name in ("allreduce", "allreduce_coalesced"):
        counting(P2ptreeGroup, name, kind_of_call)
    plain_gloo_groups = set()
    make_group, destroy = dist.distributed_c10d._new_process_group_helper, dist.destroy_process_group

    def noting_gloo(*arguments: Any, **keywords: Any) -> Any:
        group, store = make_group(*arguments, **keywords)
        if type(group) is dist.ProcessGroup:
            plain_gloo_groups.add(group.group_name)
        return group, store

    def destroy_and_write(group: Any = None) -> None:
        destroy(group)
        if group is None:
            recorded = json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])
            counts["by Gloo"] = sum(
                "all_reduce" in entry["profiling_name"] and entry["process_group"][0] not in plain_gloo_groups
                for entry in recorded
            )
            (ledger / f"{os.getpid()}.json").write_text(json.dumps(counts))

    dist.distributed_c10d._new_process_group_helper = noting_gloo
    dist.destroy_process_group = destroy_and_write


def load_tests(part_of_name: str) -> unittest.TestSuite:
    import torch
    import torch._dynamo  # once, and not in every rank
    from torch.testing._internal.common_distributed import DistTestCases

    torch.set_num_threads(1)
    for feature in ("ddp", "subgroup"):
        DistTestCases.backend_feature[feature].add("p2ptree")
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

    class OnP2ptree(TestDistBackend, DistributedTest._DistTestBase):  # type: ignore[misc]
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    names = unittest.defaultTestLoader.getTestCaseNames(OnP2ptree)
    return unittest.TestSuite(
        OnP2ptree(name) for name in names if part_of_name in name and not NEEDS_OTHER_HARDWARE.search(name)
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("-k", default="", metavar="PART_OF_A_NAME")
    options = parser.parse_args()
    os.environ.update(
        BACKEND="p2ptree",
        WORLD_SIZE=str(options.ranks),
        GLOO_SOCKET_IFNAME="lo",
        TORCH_FR_BUFFER_SIZE="100000",
    )
    with tempfile.TemporaryDirectory() as ledger:
        record_allreduces(Path(ledger))
        result = unittest.TextTestRunner().run(load_tests(options.k))
        ranks = [Counter(json.loads(path.read_text())) for path in Path(ledger).iterdir()]
    failed, total = len(result.failures) + len(result.errors), sum(ranks, Counter())
    passed = result.testsRun - failed - len(result.skipped)
    strays = sum(max(0, counts["by Gloo"] - counts["unsupported"]) for counts in ranks)
    print(f"{passed} passed, {len(result.skipped)} skipped, {failed} failed, with {options.ranks} ranks")
    print(f"allreduces, over all ranks: {dict(sorted(total.items()))}; {strays} supported ones reached Gloo")
    return int(bool(failed or strays or passed < (1 if options.k else LEAST_PASSES)))


if __name__ == "__main__":
    sys.exit(main())
