"""The other ranks: agreeing on a call, exchanging tensors, and failing together."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_REPORT_BYTES = 4096  # fixed, so that one collective gathers all reports
_MOST_INTERFACES = 64  # Gloo does not say how many a group has
_ERRORS = {error.__name__: error for error in (TypeError, ValueError, MemoryError, RuntimeError)}

# Messages are matched by tag. These stay clear of the small ones that a program may use itself.
KEYS_TAG, GRADIENTS_TAG, _UNSENT_TAG = 0xFA7700, 0xFA7710, 0xFA7720


class Transfer:
    """Messages on their way, which keep their tensors alive."""

    def __init__(self, works: list[Any], incoming: list[Tensor]) -> None:
        self._works, self._incoming = works, incoming

    def wait(self) -> list[Tensor]:
        """Return what arrived, and let go of everything."""
        while self._works:
            self._works.pop().wait()
        incoming, self._incoming = self._incoming, []
        return incoming


class Peers:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                'there is no process group: call torch.distributed.init_process_group("gloo") first'
            )
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not a member of group")
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}")
        self._group = dist.group.WORLD if group is None else group
        self._global_ranks = dist.get_process_group_ranks(self._group)
        self.rank, self.size = dist.get_rank(self._group), len(self._global_ranks)

    def agree(self, tokens: int, terms: dict[str, str] | Exception) -> list[int]:
        """Return each rank's `tokens`, or raise the same error on every rank.

        `terms` is what must be equal on all ranks, or else this rank's complaint about its input.
        """
        if isinstance(terms, Exception):
            kind = next((k for k, error in _ERRORS.items() if isinstance(terms, error)), None)
            # JSON spends up to 12 bytes on a character.
            own: Any = {"error": kind or "RuntimeError", "text": str(terms)[: _REPORT_BYTES // 13]}
        else:
            own = {"tokens": tokens, "terms": terms}
        reports = self._gather(own)
        for rank, report in enumerate(reports):
            if "error" in report:
                cause = terms if isinstance(terms, Exception) else None
                raise _ERRORS[report["error"]](f"on rank {rank}: {report['text']}") from cause
        for name, first in reports[0]["terms"].items():
            for rank, report in enumerate(reports):
                if (other := report["terms"].get(name)) != first:
                    raise ValueError(
                        f"{name} must be the same on every rank, but is {first} on rank 0 and "
                        f"{other} on rank {rank}"
                    )
        return [report["tokens"] for report in reports]

    def _gather(self, report: object) -> list[Any]:
        with self.failing_together():
            text = bytearray(json.dumps(report).encode().ljust(_REPORT_BYTES))
            own = torch.frombuffer(text, dtype=torch.uint8)
            gathered = [torch.empty_like(own) for _ in range(self.size)]
            dist.all_gather(gathered, own, self._group)
        return [json.loads(x.numpy().tobytes()) for x in gathered]

    def swap(
        self, tag: int, outgoing: Sequence[Tensor], distance: int, incoming: list[Tensor]
    ) -> Transfer:
        """Start sending to the rank `distance` ahead, and receiving from the one as far behind."""
        ahead = self._global_ranks[(self.rank + distance) % self.size]
        behind = self._global_ranks[(self.rank - distance) % self.size]
        works = []
        for number, x in enumerate(incoming):
            if x.numel():
                works.append(dist.irecv(x, behind, self._group, tag + number))
        for number, x in enumerate(outgoing):
            if x.numel():
                whole = x.detach().contiguous()
                works.append(dist.isend(whole, ahead, self._group, tag + number))
        return Transfer(works, incoming)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """On any error, hang up: a rank that waits for this one then fails too, at once."""
        try:
            yield
        except BaseException:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        # Gloo has no call for this, but closes a set of connections when a wait on it times out.
        # It has a set for each network interface, and consecutive tags take them in turn. A wait
        # for a rank that is gone fails without closing the others, so each rank is tried.
        others = [x for x in self._global_ranks if x != self._global_ranks[self.rank]]
        for number, peer in itertools.product(range(_MOST_INTERFACES), others):
            with contextlib.suppress(RuntimeError):
                room = torch.empty(1, device="cpu")
                never = dist.irecv(room, peer, self._group, _UNSENT_TAG + number)
                assert never is not None
                never.wait(datetime.timedelta(milliseconds=1))
