"""Communication between the processes of one job, which carries an error in one of them to all."""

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
    """Another process has ended or cannot be reached, so the job cannot go on."""


class ProcessGroup:
    """A process group. Every process calls the same methods in the same order. With one process nothing is sent.

    Each exchange starts with a barrier that carries an error flag. A process that has failed can therefore meet the
    others at whichever exchange they have reached, without knowing what they meant to send.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.is_main = rank == 0  # only the first process writes and prints
        self._groups: dict[str, Any] = {}
        self.in_step = True  # no process is lost, and none was interrupted between two exchanges
        self._depth = 0  # how many `sharing_errors` blocks are open
        self._failed = False  # an error was raised, and the others know of it or cannot be told

    def share(self, count: int) -> range:
        """Split `count` indices into consecutive parts in order of rank, and return this process's."""
        each, spare = divmod(count, self.size)
        start = self.rank * each + min(self.rank, spare)
        return range(start, start + each + (self.rank < spare))

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """Raise an exception from one process's block in all of them. No process leaves before all are done."""
        with self.sharing_errors():
            yield
            self.any(False)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Like `synchronized`, without the final barrier. After the block's last exchange, all must fail or none."""
        if self.size == 1:
            yield
            return
        self._depth += 1
        try:
            yield
        except Exception as error:
            if not self._failed:
                with contextlib.suppress(LostProcessError):
                    self._barrier(error=error)
            raise
        except BaseException:
            self.in_step = False
            raise
        finally:
            self._depth -= 1
            self._failed = self._failed and self._depth > 0

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Return the result of `work`, or None in every process if it raises in any."""
        self.any(False)  # so that an earlier failure is not taken for one of `work`
        try:
            with self.synchronized():
                return work()
        except LostProcessError:
            raise
        except Exception:
            self._failed = False
            return None

    def any(self, flag: object) -> bool:
        """Whether `flag` is true in any process."""
        return bool(flag) if self.size == 1 else self._barrier(bool(flag))

    def gather(self, value: T) -> list[T]:
        """Return each process's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        self._barrier()
        return self._gather(value)

    def from_main(self, make: Callable[[], T]) -> T:
        """Call `make` in the first process only, and return its result in all."""
        if self.size == 1:
            return make()
        with self.synchronized():
            box: list[Any] = [make() if self.is_main else None]
        with self._connected():
            dist.broadcast_object_list(box, 0, self._group("gloo"), torch.device("cpu"))
        return box[0]

    def check_same(self, values: Mapping[str, object], remedy: str) -> None:
        """Raise an error if the processes have different values."""
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, start=1):
            for name in {**first, **theirs}:
                if first.get(name) != theirs.get(name):
                    raise FewstepError(
                        f"The processes disagree: {name} is {first.get(name)} in process 0 and {theirs.get(name)} "
                        f"in process {rank}. {remedy}"
                    )

    def all_reduce(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Sum the tensors over the processes, with one all-reduce for each dtype."""
        return self._exchange(tensors, dist.all_reduce)

    def broadcast(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the values that these tensors have in the first process."""
        return self._exchange(tensors, functools.partial(dist.broadcast, src=0))

    def own_row(self, tensor: Tensor) -> Tensor:
        """Put `tensor` in this process's row of zeros shaped (processes, ...), so that `all_reduce` gathers them."""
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
        # Builds without NCCL, such as those for Windows, send a GPU's tensors through the CPU.
        flats = [flat if flat.is_cuda and dist.is_nccl_available() else flat.cpu() for flat in flats]
        self._barrier()
        with self._connected():
            for flat in flats:
                collective(flat, group=self._group("nccl" if flat.is_cuda else "gloo"))
        results = list(tensors)
        for flat, ((_, device), members) in zip(flats, kinds.items(), strict=True):
            parts = flat.to(device).split([tensors[index].numel() for index in members])
            for index, part in zip(members, parts, strict=True):
                results[index] = part.view(tensors[index].shape)
        return results

    def _barrier(self, flag: bool = False, error: Exception | None = None) -> bool:
        """Wait for all processes, and return whether any set `flag`. If one brings an error, the others raise it."""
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
        """Return the group for a backend. Barriers use Gloo on any device, so that they never wait for a GPU."""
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
            if isinstance(error, dist.DistBackendError | torch.OutOfMemoryError):  # NCCL's, or the GPU's
                cause = " ".join(str(error).split())[:400]
                raise LostProcessError(
                    f"Process {self.rank} could not exchange tensors with the others: {cause} "
                    "What was saved before is intact."
                ) from error
            raise LostProcessError(
                f"Process {self.rank} lost contact with another, which has died or cannot be reached. "
                "What was saved before is intact: start the job again to resume."
            ) from error


SINGLE_PROCESS = ProcessGroup()
