"""The processes that work on one job, and how they keep in step when one of them fails."""

import contextlib
import functools
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fewstep.errors import FewstepError

T = TypeVar("T")


class LostProcessError(FewstepError):
    """Another process has ended or cannot be reached, so nothing more can be agreed."""


class Team:
    """Every process calls the same methods in the same order. In a team of one, they send nothing.

    Each exchange opens with a roll call of one fixed size. So a process that has failed can answer whichever exchange
    the others have come to, without knowing what they meant to send.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.leads = rank == 0  # it writes and prints
        self._groups: dict[str, Any] = {}
        self.in_step = True  # no process is lost, and none was interrupted between two exchanges
        self._depth = 0  # of `telling`
        self._failed = False  # and the others know, or cannot be told

    def share(self, count: int) -> range:
        """This process's run of `count` things. Runs follow in the order of the ranks, and the first are longer."""
        each, spare = divmod(count, self.size)
        start = self.rank * each + min(self.rank, spare)
        return range(start, start + each + (self.rank < spare))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An exception in one process's block is raised in the others' too. No process leaves before all are done."""
        with self.telling():
            yield
            self.anyone(False)

    @contextlib.contextmanager
    def telling(self) -> Iterator[None]:
        """`together` for a block in which, after the last exchange, all processes fail alike or not at all."""
        if self.size == 1:
            yield
            return
        self._depth += 1
        try:
            yield
        except Exception as error:
            if not self._failed:
                with contextlib.suppress(LostProcessError):
                    self._roll_call(error=error)
            raise
        except BaseException:
            self.in_step = False
            raise
        finally:
            self._depth -= 1
            self._failed = self._failed and self._depth > 0

    def attempt(self, work: Callable[[], T]) -> T | None:
        """What `work` gives, or None in every process if it raises in any."""
        self.anyone(False)  # so that an earlier failure is not taken for one of `work`
        try:
            with self.together():
                return work()
        except LostProcessError:
            raise
        except Exception:
            self._failed = False
            return None

    def anyone(self, flag: object) -> bool:
        return bool(flag) if self.size == 1 else self._roll_call(bool(flag))

    def gather(self, value: T) -> list[T]:
        """Each process's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        self._roll_call()
        return self._gather(value)

    def from_leader(self, make: Callable[[], T]) -> T:
        """What `make` gives in the first process. The others do not call it."""
        if self.size == 1:
            return make()
        with self.together():
            box: list[Any] = [make() if self.leads else None]
        with self._connected():
            dist.broadcast_object_list(box, 0, self._group("gloo"), torch.device("cpu"))
        return box[0]

    def check_same(self, values: Mapping[str, object], remedy: str) -> None:
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, start=1):
            for name in {**first, **theirs}:
                if first.get(name) != theirs.get(name):
                    raise FewstepError(
                        f"The processes disagree: {name} is {first.get(name)} in process 0 and {theirs.get(name)} "
                        f"in process {rank}. {remedy}"
                    )

    def total(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The sums over the processes, by one all-reduce for each dtype."""
        return self._exchange(tensors, dist.all_reduce)

    def leaders(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The values that these tensors have in the first process."""
        return self._exchange(tensors, functools.partial(dist.broadcast, src=0))

    def own_row(self, tensor: Tensor) -> Tensor:
        """(processes, ...), zero but for this one's row. Its `total` holds every process's tensor."""
        rows = tensor.new_zeros(self.size, *tensor.shape)
        rows[self.rank] = tensor
        return rows

    @torch.no_grad()
    def _exchange(self, tensors: Sequence[Tensor], collective: Callable[..., object]) -> Sequence[Tensor]:
        if self.size == 1:
            return tensors
        kinds: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for index, tensor in enumerate(tensors):
            kinds.setdefault((tensor.dtype, tensor.device), []).append(index)
        flats = [torch.cat([tensors[index].reshape(-1) for index in members]) for members in kinds.values()]
        # Builds without NCCL, such as those for Windows, send a card's tensors through the CPU.
        flats = [flat if flat.is_cuda and dist.is_nccl_available() else flat.cpu() for flat in flats]
        self._roll_call()
        with self._connected():
            for flat in flats:
                collective(flat, group=self._group("nccl" if flat.is_cuda else "gloo"))
        results = list(tensors)
        for flat, ((_, device), members) in zip(flats, kinds.items(), strict=True):
            parts = flat.to(device).split([tensors[index].numel() for index in members])
            for index, part in zip(members, parts, strict=True):
                results[index] = part.view(tensors[index].shape)
        return results

    def _roll_call(self, flag: bool = False, error: Exception | None = None) -> bool:
        """Whether any process has set `flag`. If any brings an error, those that bring none raise it."""
        answers = torch.tensor([error is not None, flag], dtype=torch.int32, device="cpu")
        with self._connected():
            dist.all_reduce(answers, group=self._group("gloo"))
        failures, flags = answers.tolist()
        if failures:
            self._failed = self._depth > 0
            causes = self._gather(None if error is None else self._cause(error))
            if error is None:
                raise FewstepError(next(filter(None, causes)))
        return flags > 0

    def _cause(self, error: Exception) -> str:
        kind = "" if isinstance(error, FewstepError) else f"{type(error).__name__}: "
        return f"In process {self.rank}, on {socket.gethostname()}: {kind}{error}"

    def _gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self._connected():
            dist.all_gather_object(values, value, self._group("gloo"))
        return values

    def _group(self, backend: str) -> Any:
        """Agreements go by Gloo whatever the device, so that they never wait for a card."""
        if backend not in self._groups:
            serves = dist.get_backend() == backend
            self._groups[backend] = None if serves else dist.new_group(backend=backend)
        return self._groups[backend]

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._failed, self.in_step = self._depth > 0, False
            if isinstance(error, dist.DistBackendError | torch.OutOfMemoryError):  # NCCL's, or the card's
                cause = " ".join(str(error).split())[:400]
                raise LostProcessError(
                    f"Process {self.rank} could not exchange tensors with the others: {cause} "
                    "What was saved before is intact."
                ) from error
            raise LostProcessError(
                f"Process {self.rank} lost contact with another, which has died or cannot be reached. "
                "What was saved before is intact: start the job again to resume."
            ) from error


ALONE = Team()
