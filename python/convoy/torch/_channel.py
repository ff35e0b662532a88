"""The group in which Elastic's own collectives run, apart from those of the user's loop."""

import contextlib
from collections.abc import Iterator

import numpy

import convoy


class Channel:
    """It is split from the user's group and never commits. A member that gives a step up frees it,
    which ends the others' waits without waiting for them, and after that step it is split anew."""

    def __init__(self, parent: convoy.Group) -> None:
        self._parent = parent
        self._group: convoy.Group | None = None
        self._color = 0
        self.fault: convoy.Error | None = None

    @property
    def is_open(self) -> bool:
        return self._group is not None

    @property
    def group(self) -> convoy.Group:
        if self._group is None:
            raise convoy.CancelledError("the step was given up")
        return self._group

    def open(self) -> None:
        """Collective over the user's group."""
        # A color that no member has had, so that none takes this group for an earlier one.
        color = numpy.array(self._color + 1)
        self._parent.allreduce(color, op="max")
        self._color = int(color)
        self._group = self._parent.split(self._color)

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.free(timeout=0)

    @contextlib.contextmanager
    def tolerating_faults(self) -> Iterator[None]:
        """Leaves the group's faults to the commit, which mends them or raises. A fault of this
        member's own would only come again. After either, the step cannot commit."""
        try:
            yield
        except BaseException as error:
            self.close()
            if not (isinstance(error, convoy.Error) and self._is_the_groups(error)):
                raise
            self.fault = self.fault or error.with_traceback(None)

    def _is_the_groups(self, error: convoy.Error) -> bool:
        if isinstance(error, convoy.DeviceError | convoy.ResourceError):
            return error.peer not in (None, self._parent.member.id)
        return not isinstance(
            error, convoy.ArgumentError | convoy.MismatchError | convoy.UnsupportedError
        )
