"""The largest difference between training in one process and in several, for each kind of learner.

    python benchmarks/processes.py [--processes 2] [--dtype float64] [--updates 5] [--engine plain]

It starts torchrun on this machine, and each process takes one thread. The images are noise about a pattern for each
class, so no data is needed.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import machine
import numpy as np
import torch

import fewstep
from fewstep import heads, measures
from fewstep.data import ImageSet
from fewstep.models import R2D2, Conv4, ResNet12

SIZE, CLASSES, WAYS = 16, 12, 5


def conv4(outputs: int | None) -> torch.nn.Module:
    return Conv4(3, outputs, image_size=SIZE, width=16)


def r2d2(outputs: int | None) -> torch.nn.Module:
    return R2D2(3, outputs, image_size=SIZE, width=12)


def resnet12(outputs: int | None) -> torch.nn.Module:
    return ResNet12(3, outputs, image_size=SIZE, width=8)


CASES: list[tuple[str, int, Callable[[], torch.nn.Module]]] = [
    ("MAML, Conv-4", 4, lambda: fewstep.MAML(conv4(WAYS), steps=2)),
    ("MAML, R2-D2 net (dropout)", 3, lambda: fewstep.MAML(r2d2(WAYS), steps=2)),
    ("GAP, R2-D2 net (dropout)", 3, lambda: fewstep.MAML(r2d2(WAYS), steps=2, preconditioner=fewstep.GAP())),
    ("ProtoNet, Conv-4", 3, lambda: fewstep.HeadLearner(conv4(None), heads.Prototypes())),
    ("Ridge, R2-D2 net (dropout)", 3, lambda: fewstep.HeadLearner(r2d2(None), heads.Ridge())),
    ("SVM, ResNet-12 (DropBlock)", 3, lambda: fewstep.HeadLearner(resnet12(None), heads.SVM())),
    ("Classical, Conv-4", 1, lambda: fewstep.Classical(conv4(CLASSES))),
    ("R_FC, ResNet-12 (DropBlock)", 1, lambda: fewstep.Classical(resnet12(CLASSES), regularizer=measures.quadruple_fc)),
    ("R_HV, R2-D2 net (dropout)", 1, lambda: fewstep.Classical(r2d2(CLASSES), regularizer=measures.quadruple_hv)),
    ("Reptile, Conv-4", 3, lambda: fewstep.Reptile(conv4(WAYS))),
    ("Weight clustering, Conv-4", 3, lambda: fewstep.Reptile(conv4(WAYS), clustering=0.1)),
]


def image_set() -> ImageSet:
    random = np.random.default_rng(0)
    classes = {
        f"{name:02}": (random.integers(0, 128, (SIZE, SIZE, 3)) + random.integers(0, 128, (8, SIZE, SIZE, 3))).astype(
            np.uint8
        )
        for name in range(CLASSES)
    }
    return ImageSet(classes, {"train": list(classes), "val": [], "test": []}, SIZE, 3, invert=False)


def trained(
    make: Callable[[], torch.nn.Module], tasks: int, options: argparse.Namespace, distributed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """All weights and buffers, and each update's loss."""
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)
    learner, images = make().to(dtype), image_set()
    classical = isinstance(learner, fewstep.Classical)
    stream = images.batches("train", ways=11, queries=2) if classical else images.tasks("train", shots=2, queries=3)

    def episodes() -> Iterator[fewstep.Episode]:
        for episode in stream:
            yield episode._replace(support_x=episode.support_x.to(dtype), query_x=episode.query_x.to(dtype))

    trainer = fewstep.Trainer(learner, episodes(), tasks, engine=options.engine, distributed=distributed)
    losses = [trainer.step() for _ in range(options.updates)]
    state = torch.cat([tensor.double().flatten() for tensor in learner.state_dict().values()])
    return state, torch.tensor(losses, dtype=torch.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--dtype", choices=("float64", "float32"), default="float64")
    parser.add_argument("--engine", choices=("plain", "compiled"), default="plain")
    parser.add_argument("--updates", type=int, default=5)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        launcher = ["torch.distributed.run", f"--nproc-per-node={options.processes}", "--master-addr=127.0.0.1"]
        command = [sys.executable, "-m", *launcher, __file__, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False).returncode)
    shared = [trained(make, tasks, options, distributed=True) for _, tasks, make in CASES]
    if os.environ["RANK"] != "0":
        return
    print(
        f"{machine.describe()}\n{options.processes} processes against 1, {options.updates} updates, {options.dtype}\n"
    )
    print("| Learner | Tasks | Weights and buffers | Loss |\n|---|---|---|---|")
    for (name, tasks, make), several in zip(CASES, shared, strict=True):
        alone = trained(make, tasks, options, distributed=False)
        state, loss = ((ours - theirs).abs().max().item() for ours, theirs in zip(several, alone, strict=True))
        print(f"| {name} | {tasks} | {state:.0e} | {loss:.0e} |")


if __name__ == "__main__":
    main()
