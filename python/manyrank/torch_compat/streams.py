"""torch.cuda.Stream and Event, over the device-neutral classes that reach our guard."""

from collections.abc import Callable
from typing import Any

import torch

from manyrank.torch_compat.refusals import NO_IPC, refusal
from manyrank.torch_compat.state import native


class Stream(torch.Stream):  # type: ignore[misc]
    def __new__(cls, device: Any = None, priority: int = 0, **ids: int) -> "Stream":
        stream: Stream
        if ids:
            stream = super().__new__(cls, **ids)
        else:
            index = torch.cuda._utils._get_device_index(device, optional=True)
            stream = super().__new__(cls, torch.device("cuda", index), priority=priority)
        return stream

    @property
    def priority(self) -> int:
        return int(native().stream_priority(self.stream_id))

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class Event(torch.Event):  # type: ignore[misc]
    _is_external: bool

    ipc_handle = refusal("torch.cuda.Event.ipc_handle", NO_IPC)
    from_ipc_handle = staticmethod(refusal("torch.cuda.Event.from_ipc_handle", NO_IPC))

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> "Event":
        event: Event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        event._is_external = external
        return event

    def record(self, stream: Any = None) -> None:
        self._queue(super().record, stream)

    def wait(self, stream: Any = None) -> None:
        self._queue(super().wait, stream)

    def _queue(self, call: Callable[..., None], stream: Any) -> None:
        """A CUDA graph records the calls of an external event, and makes them at each replay."""
        if self._is_external:
            with torch.cuda.stream(stream):
                if native().is_capturing():
                    native().capture_kernel("an external event", [], call)
                    return
        call() if stream is None else call(stream)

    @property
    def cuda_event(self) -> int:
        return int(self.event_id)

    def elapsed_time(self, end_event: Any) -> float:
        """The base class's method refuses instances of subclasses."""
        if not isinstance(end_event, torch.Event):
            raise TypeError(f"expected an Event, not {type(end_event).__name__}")
        return float(native().elapsed_time(self, end_event))
