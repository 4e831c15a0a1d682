"""Orders work on a device. The CPU does work as it is launched, so there these do nothing."""

from contextlib import AbstractContextManager, nullcontext

import torch


class Event:
    """The work launched on a stream up to some point."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._event = None
        if stream is not None:
            self._device = stream.device
            self._event = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps
            self._event.record(stream)

    @property
    def done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        """Block this thread, which must not be the step loop's."""
        if self._event:
            make_current(self._device)
            self._event.synchronize()

    def precede_steps(self) -> None:
        """Make the device finish it before whatever this thread launches from now on."""
        if self._event:
            self._event.wait()


class Stream:
    """For work that runs beside the current stream's."""

    def __init__(self, device: torch.device, *, urgent: bool = False) -> None:
        self._device = device
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)

    def use(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else self._stream

    def fork(self) -> AbstractContextManager[object]:
        """Use it, for work that follows what the current stream has so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return self.use()

    def join(self) -> None:
        """Make the current stream wait for what this one has so far."""
        if self._stream is not None:
            event = torch.Event(self._device)  # far quicker than `torch.cuda`'s own
            event.record(self._stream)
            event.wait()

    def launched(self) -> Event:
        return Event(self._stream)


def launched(device: torch.device) -> Event:
    """What the current stream has so far."""
    return Event(torch.cuda.current_stream(device) if device.type == "cuda" else None)


def synchronize(device: torch.device) -> None:
    """Wait for all streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def make_current(device: torch.device) -> None:
    """For this thread, which would otherwise open a context on the first GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
