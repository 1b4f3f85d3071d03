"""Making the runs of a comparison in several processes, where one run cannot keep every core busy.

The workers are new interpreters that run this module, so a user's script needs no `__main__` guard. Each takes pickled
jobs on its stdin and answers on its stdout. When its stdin closes, it saves a checkpoint and stops.
"""

import contextlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fewstep.engine.batching import CPU_BUDGET_BYTES
from fewstep.errors import FewstepError, current_wording, quiet_log, set_wording
from fewstep.experiments.config import Config
from fewstep.experiments.memory import is_out_of_memory, memory_limit
from fewstep.experiments.procedure import Compared, TrainAndScore, procedure_for
from fewstep.experiments.resuming import OnStep, run_to_resume
from fewstep.experiments.run import iterations_made

log = logging.getLogger("fewstep")

_FEWEST_ITERATIONS = 100  # in all. Fewer are done before the workers have started
_THREADS_OF_A_CONV_NET = 4  # how many one run can keep busy
_FLUSH_SECONDS = 0.1


def worker_count(planned: Mapping[Path, Config]) -> int:
    """How many runs to make at once."""
    configs = list(planned.values())
    if any(each.objects or each.inputs.pretrained or each.training.device != "cpu" for each in configs):
        return 1
    left = [config.training.iterations - iterations_made(place) for place, config in planned.items()]
    if sum(left) < _FEWEST_ITERATIONS:
        return 1
    threads = 1 if all(each.inputs.backbone == "mlp" for each in configs) else _THREADS_OF_A_CONV_NET
    room = (memory_limit() or CPU_BUDGET_BYTES) // CPU_BUDGET_BYTES
    return max(1, min(sum(each > 0 for each in left), torch.get_num_threads() // threads, room))


@contextlib.contextmanager
def side_by_side(
    planned: Mapping[Path, Config], begun: Sequence[Path], fine_tuner: str | None, order: Sequence[Path], workers: int
) -> Iterator[TrainAndScore]:
    """Start the runs in this order. The function that it gives passes on one run's progress, and waits for its end."""
    jobs: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
    for place in (*order, *[None] * workers):
        jobs.put(place)
    news: dict[Path, queue.SimpleQueue[tuple[str, Any]]] = {place: queue.SimpleQueue() for place in order}
    prepared = threading.Barrier(workers)  # no worker may find a folder that another has half made
    threads = str(max(1, torch.get_num_threads() // workers))
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))

    def fail(error: Exception) -> None:
        for each in news.values():
            each.put(("error", error))
        prepared.abort()

    def serve(worker: Any) -> None:
        try:
            _send(worker.stdin, (dict(planned), list(begun), fine_tuner, current_wording()))
            if (message := pickle.load(worker.stdout))[0] == "error":
                fail(message[1])
            prepared.wait()
            while message[0] != "error" and (place := jobs.get()) is not None:
                _send(worker.stdin, place)
                while (message := pickle.load(worker.stdout))[0] in ("log", "step"):
                    news[place].put(message)
                news[place].put(message)
        except (EOFError, OSError, pickle.UnpicklingError):
            fail(FewstepError("A process that made runs was killed, perhaps for lack of memory. Run this again."))
        except Exception as error:  # which comes after the first failure, if it only follows from that
            fail(error)

    def train_and_score(config: Config, folder: Path, on_step: OnStep) -> Compared:
        while True:
            kind, content = news[folder].get()
            if kind == "done":
                return content
            if kind == "error":
                raise content
            (on_step if kind == "step" else log.log)(*content)

    with contextlib.ExitStack() as stop:
        started = []
        for _ in range(workers):
            # In a session of its own, a worker does not get the terminal's Ctrl-C as well.
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
            started.append(worker := subprocess.Popen([sys.executable, "-P", "-m", __name__], env=environment, **pipes))
            stop.enter_context(worker)
            stop.callback(worker.wait)
            threading.Thread(target=serve, args=(worker,), daemon=True).start()
        try:
            yield train_and_score
        finally:
            for worker in started:
                with contextlib.suppress(OSError):
                    worker.stdin.close()  # type: ignore[union-attr]


def _send(pipe: Any, message: object, flush: bool = True) -> None:
    pipe.write(pickle.dumps(message))
    if flush:
        pipe.flush()


def _work() -> None:
    answers, flushed = os.fdopen(os.dup(1), "wb"), time.monotonic()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)  # so that nothing that is printed gets among the answers
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                jobs.put(pickle.load(sys.stdin.buffer))
        os.kill(os.getpid(), signal.SIGTERM)

    def tell(kind: str, content: object) -> None:
        nonlocal flushed
        urgent = kind != "step" or time.monotonic() > flushed + _FLUSH_SECONDS
        with contextlib.suppress(OSError):  # the comparison has ended, and the checkpoint is still to be saved
            _send(answers, (kind, content), urgent)
        flushed = time.monotonic() if urgent else flushed

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell("log", (record.levelno, "%s", record.getMessage()))

    threading.Thread(target=listen, daemon=True).start()
    log.addHandler(Forward())
    log.setLevel(logging.INFO)
    planned, places, fine_tuner, wording = jobs.get()
    set_wording(wording)
    try:
        with quiet_log():
            begun = {place: run for place in places if (run := run_to_resume(place, planned[place]))}
            train_and_score = procedure_for(next(iter(planned.values()))).prepare_comparison(planned, begun, fine_tuner)
        tell("ready", None)
        for place in iter(jobs.get, None):
            tell("done", train_and_score(planned[place], place, lambda *step: tell("step", step)))
    except Exception as error:
        expected = isinstance(error, FewstepError | OSError) or is_out_of_memory(error)
        tell("error", error if expected else RuntimeError(traceback.format_exc()))
        threading.Event().wait()  # for `listen`, which holds stdin, to end the process


if __name__ == "__main__":
    _work()
