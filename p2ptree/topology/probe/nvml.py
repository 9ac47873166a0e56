"""NVML queries that answer None instead of failing: any of them may be unsupported, or meet a lost GPU."""

from typing import Any, NamedTuple, Self

from p2ptree.topology.pci import canonical_bus_id

Handle = Any

# nvml.h's values. The binding's names for them differ between releases, and one is a tuple.
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED = 3, 4, 9
LIBRARY_NOT_FOUND, FUNCTION_NOT_FOUND, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN_ERROR = 12, 13, 15, 18, 999
_VALUE_MEMBERS = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal", 6: "usVal"}


class Answer(NamedTuple):
    value: Any = None
    code: int = 0  # NVML's error, or 0
    error: str = ""


class Nvml:
    """NVML, started for a `with` block. If it cannot start, `start` says why and queries fail."""

    def __init__(self) -> None:
        import pynvml

        self.binding = pynvml
        self.start = Answer()

    def __enter__(self) -> Self:
        self.start = self.call("nvmlInit")
        return self

    def __exit__(self, *_: object) -> None:
        self.call("nvmlShutdown")

    def call(self, function: str, *arguments: object) -> Answer:
        if self.start.code:
            return self.start
        if not hasattr(self.binding, function):
            return Answer(None, FUNCTION_NOT_FOUND, f"this release of nvidia-ml-py lacks {function}")
        try:
            return Answer(getattr(self.binding, function)(*arguments))
        except self.binding.NVMLError as error:
            return Answer(None, error.value, str(error))
        except UnicodeDecodeError:  # some drivers return junk for a name
            return Answer(None, UNKNOWN_ERROR, "the answer is not text")

    def ask(self, query: str, handle: Handle, *arguments: object) -> Any:
        """The result of nvmlDevice<query>, as in ask("GetName", handle), or None."""
        return None if handle is None else self.call(f"nvmlDevice{query}", handle, *arguments).value

    def field(self, handle: Handle, field_id: int, link: int = 0) -> int | None:
        """One of GetFieldValues' values. That call succeeds even when the field fails."""
        values = self.ask("GetFieldValues", handle, [(field_id, link)])
        if values is None or values[0].nvmlReturn or values[0].valueType not in _VALUE_MEMBERS:
            return None
        return int(getattr(values[0].value, _VALUE_MEMBERS[values[0].valueType]))

    def bus_id(self, handle: Handle, link: int | None = None) -> str | None:
        """The address of a GPU, or of the far end of one of its NVLinks."""
        info = (
            self.ask("GetPciInfo", handle)
            if link is None
            else self.ask("GetNvLinkRemotePciInfo", handle, link)
        )
        try:
            return canonical_bus_id(info.busId) if info else None
        except UnicodeDecodeError:  # an NVSwitch may have junk for an address
            return None

    def devices(self) -> list[Answer]:
        """Each GPU's handle by nvidia-smi's index, or why there is none, whatever CUDA may see."""
        answers = []
        for index in range(self.call("nvmlDeviceGetCount").value or 0):
            answer = self.call("nvmlDeviceGetHandleByIndex", index)
            # A GPU that has fallen off the bus may still give a handle.
            identity = answer if answer.code else self.call("nvmlDeviceGetUUID", answer.value)
            answers.append(identity if identity.code == GPU_IS_LOST else answer)
        return answers
