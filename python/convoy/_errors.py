"""One exception for each convoy_status."""

import builtins

ANY_PEER = 2**64 - 1


class Error(RuntimeError):
    """A failure of Convoy. ``peer`` is the id of the member that it is about, if there is one."""

    __module__ = "convoy"  # as tracebacks should show it
    peer: int | None = None

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "convoy"


class ArgumentError(Error, ValueError):
    """An argument is malformed, or names something that is gone."""


class MismatchError(Error):
    """Members disagree on an operation, dtype, count, root or size."""


class PeerLostError(Error):
    """The member died, fell silent or left."""


class TimeoutError(Error, builtins.TimeoutError):
    """A live member did not arrive in time, or nothing did."""


class UnreachableError(Error):
    """The member lives, but no path carries data to it."""


class DeniedError(Error):
    """The secret is wrong or missing, or another job or protocol answered."""


class ExpelledError(Error):
    """The group went on without this member, or has no quorum here."""


class StateLostError(Error):
    """No member that holds the group's state is left."""


class ResourceError(Error):
    """Memory, sockets, threads or the like ran out."""


class UnsupportedError(Error):
    """This build, process or tensor cannot do that."""


class CancelledError(Error):
    """The operation was cancelled, interrupted, or voted down."""


class DeviceError(Error):
    """CUDA reported an error, here or on the member that is named."""


_BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: MismatchError,
    3: PeerLostError,
    4: TimeoutError,
    5: UnreachableError,
    6: DeniedError,
    7: ExpelledError,
    8: StateLostError,
    9: ResourceError,
    10: UnsupportedError,
    11: CancelledError,
    12: DeviceError,
}


def make_error(status: int, text: bytes, peer: int) -> Error:
    """Called by the extension."""
    error = _BY_STATUS[status](text.decode(errors="replace"))
    error.peer = None if peer == ANY_PEER else peer
    return error
