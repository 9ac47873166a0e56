"""Keeps torch.compile out of our Python, which DDP calls from inside compiled code."""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T")

_SKIP = eval_frame._FrameAction.SKIP


def never_compiled(target: T) -> T:
    """For a function, or each method of a class, and all that they call.

    torch.compiler.disable does the same, but takes seconds to import and adds a wrapper to every call.
    """
    for member in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(member, FunctionType):
            eval_frame.set_code_exec_strategy(member.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    return target
