from collections.abc import Callable, Sequence

_Branch = tuple[int, int, list[int]]
_Tree = tuple[int, int, list[_Branch]]
_Lookout = Callable[[], None]

class Pool:
    def __init__(
        self, size: int, limits: Sequence[int], plans: Sequence[Sequence[_Tree]], threads: int, /
    ) -> None: ...
    def try_all_reduce(self, arrays: object, op: object, out: object, /) -> bool: ...
    def run(
        self,
        collective: int,
        nbytes: int,
        type: int,
        op: int,
        root: int,
        inputs: Sequence[int],
        outputs: Sequence[int],
        /,
    ) -> None: ...
    def stop(self) -> None: ...

class Exchange:
    def __init__(
        self, rank: int, size: int, boxes: int, least_chunk_bytes: int, slot_bytes: int, /
    ) -> None: ...
    @staticmethod
    def bytes_for(size: int, slot_bytes: int, /) -> int: ...

class Rank:
    def __init__(
        self,
        member: int,
        bell: int,
        limits: Sequence[int],
        plans: Sequence[Sequence[_Tree]],
        exchange: Exchange,
        crowded: bool,
        /,
    ) -> None: ...
    def try_all_reduce(self, array: object, op: object, lookout: _Lookout, /) -> int | None: ...
    def run(
        self,
        collective: int,
        nbytes: int,
        type: int,
        op: int,
        root: int,
        input: int,
        output: int,
        lookout: _Lookout,
        /,
    ) -> int: ...
    def recover(self, lookout: _Lookout, /) -> int: ...
    def add_segment(self, segment: int, first_part: int, part_bytes: int, /) -> None: ...
    def remove_segment(self, first_part: int, part_bytes: int, /) -> None: ...

class Mapping:
    def __init__(self, descriptor: int, offset: int, nbytes: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def give_back(self, offset: int, nbytes: int, /) -> None: ...

def describe_dlpack(capsule: object, /) -> tuple[int, int, int, list[int], list[int], bool, object]: ...
def fail_at_exit() -> None: ...
