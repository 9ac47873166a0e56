"""A torch store as the transport by which a group's ranks meet."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from p2ptree.errors import PeerError
from p2ptree.runtime import doze


@contextmanager
def _using_store() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise PeerError(f"the group's store failed, as it does when its host has died: {error}") from error


class StoreTransport:
    """A store can hold the keys of an earlier group, as after a restart. So nothing in it is believed until
    every rank has echoed a digest of all records, this rank's new one among them.
    """

    def __init__(self, store: Store, rank: int, numbers: Sequence[int]) -> None:
        self.numbers, self._store, self._rank = numbers, store, rank
        self._record_keys = [f"p2ptree/record/{other}" for other in range(len(numbers))]
        self._echo_keys = [f"p2ptree/echo/{other}" for other in range(len(numbers))]
        self._records: list[bytes] = []
        self._digest, self._is_echoed = "", False

    @_using_store()
    def offer(self, data: bytes) -> None:
        self._store.set(self._record_keys[self._rank], data.hex())

    @_using_store()
    def has_ended(self) -> bool:
        store = self._store
        if store.check(self._record_keys):
            self._records = store.multi_get(self._record_keys)
            if self._digest != (digest := hashlib.sha256(b" ".join(self._records)).hexdigest()):
                self._digest = digest
                store.set(self._echo_keys[self._rank], digest)
            echoes = store.multi_get(self._echo_keys) if store.check(self._echo_keys) else ()
            self._is_echoed = set(echoes) == {digest.encode()}
        return self._is_echoed

    def rest(self, waited_s: float) -> None:
        doze(waited_s)

    @_using_store()
    def collected(self) -> Sequence[bytes | None]:
        store = self._store
        if not all(present := [self._is_echoed or store.check([key]) for key in self._record_keys]):
            return [b"" if has_come else None for has_come in present]
        self._is_echoed = self._is_echoed or self.has_ended()
        return [
            bytes.fromhex(record.decode())
            if self._is_echoed or (store.check([key]) and store.get(key) == self._digest.encode())
            else None
            for record, key in zip(self._records, self._echo_keys, strict=True)
        ]
