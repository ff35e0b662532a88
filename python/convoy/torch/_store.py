"""Founds a job through PyTorch's store.

torchrun keeps its store when it restarts the workers, with whatever keys they left, and its count
of restarts may differ from host to host. So the ranks first agree on a name for this attempt, in a
way that no old key can disturb.
"""

import secrets
import time
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

import convoy

_LONGEST_PAUSE = 0.1  # seconds


class _Attempt:
    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store = PrefixStore("convoy", store)
        self._rank = rank
        self._size = size
        self._written: set[str] = set()
        self._gathers = 0
        self._name = ""

    def _set(self, key: str, value: str | bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]
        self._written.add(key)

    def _ask_for_name(self) -> None:
        """Only a rank 0 that lives can answer a question that was never asked before."""
        question = secrets.token_hex(8)
        self._set(f"question/{self._rank}", question)
        self._name = self._store.get(f"answer/{question}").decode()
        self._set(f"{self._name}/heard/{self._rank}", "")

    def _hand_out_name(self, timeout: float) -> None:
        """A rank's question may be an old one, until that rank has heard."""
        self._name = secrets.token_hex(8)
        deadline, pause = time.monotonic() + timeout, 0.001
        waiting = list(range(1, self._size))
        while waiting := [r for r in waiting if not self._store.check([f"{self._name}/heard/{r}"])]:
            if time.monotonic() > deadline:
                raise convoy.TimeoutError(
                    f"ranks {waiting} have not come to the new process group within its timeout "
                    f"of {timeout:g} s"
                )
            for rank in waiting:
                if self._store.check([f"question/{rank}"]):
                    answer = f"answer/{self._store.get(f'question/{rank}').decode()}"
                    if answer not in self._written:
                        self._set(answer, self._name)
            time.sleep(pause)
            pause = min(1.25 * pause, _LONGEST_PAUSE)

    def agree_on_name(self, timeout: float) -> None:
        if self._rank == 0:
            self._hand_out_name(timeout)
        else:
            self._ask_for_name()

    def allgather(self, mine: bytes) -> list[bytes]:
        self._gathers += 1
        prefix = f"{self._name}/{self._gathers}/"
        self._set(f"{prefix}{self._rank}", mine)
        return [self._store.get(f"{prefix}{rank}") for rank in range(self._size)]

    def delete_keys(self) -> None:
        for key in self._written:
            self._store.delete_key(key)


def found_by_store(
    store: Store, rank: int, size: int, timeout: float, settings: dict[str, Any]
) -> convoy.Member:
    attempt = _Attempt(store, rank, size)
    attempt.agree_on_name(timeout)
    member = convoy.init(rank, size, attempt.allgather, **settings)
    # The store may outlive this job, or die with rank 0 as soon as that returns.
    member.world.barrier()
    attempt.delete_keys()
    member.world.barrier()
    return member
