"""What the processes of test_distributed.py do. The tests run the same in one process, to compare."""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from helpers import classification, regression
from torch import nn

import fewstep
from fewstep import measures
from fewstep.data import SinusoidTasks
from fewstep.heads import Prototypes, Ridge
from fewstep.models import R2D2, ResNet12
from fewstep.training import loop

SHAPE = (2, 16, 16)


def conv(outputs=3, momentum=0.1, between=None):
    body = [nn.Conv2d(2, 4, 3, 2, bias=False), nn.BatchNorm2d(4, momentum=momentum), nn.Tanh(), nn.Dropout2d(0.2)]
    dense = [nn.Flatten(), nn.Linear(196, 6), nn.Dropout(0.3, inplace=True), between or nn.Identity()]
    return nn.Sequential(*body, *dense, nn.Linear(6, outputs))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.view(15, 6)


class Centring(nn.Module):
    """It reads a buffer that its examples have written, and counts them in one that grows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))
        self.register_buffer("seen", torch.zeros(0, dtype=torch.int64))

    def forward(self, x):
        y = x - self.centre.clone()
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.3)
            self.seen.resize_(len(self.seen) + 1)[-1] = len(x)
        return y


class Renormalizing(nn.BatchNorm1d):
    def forward(self, x):
        return self.running_mean.clone() + super().forward(x)


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))


def resnet():
    return ResNet12(2, 3, image_size=16, width=2, dropout=0.3)


# name: (learner, tasks in a batch)
CASES = {
    "maml": (lambda: fewstep.MAML(conv(), steps=2), 4),
    "gap": (lambda: fewstep.MAML(conv(), steps=2, preconditioner=fewstep.GAP()), 3),
    "maml, one task": (lambda: fewstep.MAML(conv(), steps=1), 1),
    "maml++": (lambda: fewstep.MAMLPlusPlus(conv(), steps=2, anneal=3), 3),
    "mt-net, prototypes": (lambda: fewstep.MAML(conv(), steps=2, preconditioner=fewstep.MTNet(), head=Prototypes()), 3),
    "protonet": (lambda: fewstep.HeadLearner(conv(), Prototypes()), 3),
    "ridge, cumulative statistics": (lambda: fewstep.HeadLearner(conv(momentum=None), Ridge()), 3),
    "ridge, one task": (lambda: fewstep.HeadLearner(conv(), Ridge()), 1),
    "reptile": (lambda: fewstep.Reptile(conv(), steps=2), 3),
    "clustering": (lambda: fewstep.Reptile(conv(), steps=3, clustering=5.0), 3),
    "reptile, one task": (lambda: fewstep.Reptile(conv(), steps=2), 1),
    "classical": (lambda: fewstep.Classical(conv(momentum=None)), 1),
    "classical, whole batches": (lambda: fewstep.Classical(conv(), regularizer=measures.quadruple_fc), 3),
    "fc, dropblock": (lambda: fewstep.Classical(resnet(), regularizer=measures.quadruple_fc), 1),
    "hv": (lambda: fewstep.Classical(R2D2(2, 3, image_size=16, width=3), regularizer=measures.quadruple_hv), 1),
    "classical, mixing examples": (lambda: fewstep.Classical(conv(between=Centred())), 1),
    "classical, fixed batch": (lambda: fewstep.Classical(conv(between=FixedBatch())), 1),
    "maml, spectral norm": (lambda: fewstep.MAML(conv(between=spectral()), steps=1), 3),
    "reptile, spectral norm": (lambda: fewstep.Reptile(conv(between=spectral()), steps=1), 3),
    "classical, spectral norm": (lambda: fewstep.Classical(conv(between=spectral())), 1),
    "protonet, own buffers": (lambda: fewstep.HeadLearner(conv(between=Centring()), Prototypes()), 3),
    "classical, own buffers": (lambda: fewstep.Classical(conv(between=Centring())), 1),
    "classical, reading statistics": (lambda: fewstep.Classical(conv(between=Renormalizing(6))), 2),
}


def train(name, rank=0):
    """Each process starts from another seed, and only the first one's may count."""
    make, batch_size = CASES[name]
    torch.manual_seed(rank)
    learner, sizes = make(), []
    next(learner.model.children()).register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    tasks = (classification(SHAPE) for _ in itertools.count())
    options = {"optimizer": "sgd", "lr": 0.05, "momentum": 0.5, "engine": "plain", "distributed": True}
    trainer = fewstep.Trainer(learner, tasks, batch_size, **options)
    losses = [trainer.step() for _ in range(2)]
    examples = sizes[-1:]
    validation = None if "fixed" in name else (classification(SHAPE) for _ in range(3))
    last = trainer.fit(3, validation=validation)[-1]
    scores = [last["validation"]["mean"]] if validation else []
    return {"state": learner.state_dict(), "losses": [*losses, last["loss"], *scores], "examples": examples}


class Noting(SinusoidTasks):
    def __init__(self, split):
        super().__init__(split)
        self.drawn = []

    def task_at(self, index):
        self.drawn.append(index)
        return fewstep.Episode(*(tensor.double() for tensor in super().task_at(index)))


def waves(seed=0):
    torch.manual_seed(seed)
    return fewstep.MAML(fewstep.models.MLP(1, 1, hidden=(5,)), F.mse_loss, steps=1)


def sharing(learner, tasks, batch_size=3):
    return fewstep.Trainer(learner, tasks, batch_size, engine="plain", distributed=True)


def streams(rank=0):
    learner, tasks, held_out = waves(rank), Noting("train"), Noting("test")
    before = [weight.detach().clone() for weight in learner.parameters()]
    scores = [fewstep.evaluate(learner, held_out, episodes=count, distributed=True) for count in (5, 1)]
    unchanged = all(map(torch.equal, before, learner.parameters()))
    sharing(learner, tasks).fit(2)
    values = [scores[0].mean, scores[0].ci95, scores[0].episodes, scores[1].mean]
    return {"scores": values, "unchanged": unchanged, "trained": tasks.drawn, "tested": held_out.drawn}


def agreed_paths(rank):
    """Of a process that has no task to settle its path, and of one that is ready to compile while another is not."""
    idle = fewstep.Trainer(fewstep.HeadLearner(nn.Flatten(), Ridge()), [classification(SHAPE)], 1, distributed=True)
    differing = fewstep.Trainer(waves(), Noting("train"), 1, engine="compiled" if rank else "plain", distributed=True)
    idle.step(), differing.step()
    return [idle.engine, differing.engine]


def unshared(rank):
    return fewstep.Trainer(waves(rank), Noting("train"), engine="plain").step()


def resumed(folder, rank):
    """The second process is given a folder of its own, as on another machine. Their clocks disagree too."""
    loop.CHECKPOINT_SECONDS = -1 if rank else 30
    trainer = sharing(waves(), Noting("train"))
    trainer.fit(6, out=folder / ("elsewhere" if rank else "run"))
    loop.CHECKPOINT_SECONDS = 30
    return trainer.learner.state_dict()


def stopped(folder, rank):
    def interrupt(iteration, *_):
        if rank == 1 and iteration == 3:
            signal.raise_signal(signal.SIGINT)

    trainer = sharing(waves(), Noting("train"))
    try:
        trainer.fit(1000, out=folder / "stopped", callback=interrupt)
    except KeyboardInterrupt:
        return trainer.iteration


def failures(folder, rank):
    def on_tasks(learner, bad):
        return lambda: sharing(learner, [regression(1), regression(1), bad]).step()

    def callback(iteration, *_):
        if rank == 0 and iteration == 2:
            raise KeyError("mine")

    def picky(guess, y):
        if len(y) == 7:
            raise fewstep.FewstepError("Seven is too many.")
        return F.mse_loss(guess, y)

    acts = {
        "loss": on_tasks(fewstep.MAML(nn.Linear(1, 1), picky), regression(1, support=7)),
        "lockstep": on_tasks(fewstep.Reptile(nn.Linear(1, 1), picky, clustering=1.0), regression(1, support=7)),
        "divergence": on_tasks(waves(), regression(1)._replace(query_y=torch.full((6, 1), torch.nan))),
        "callback": lambda: sharing(waves(), Noting("train")).fit(5, callback=callback),
        "folder": lambda: sharing(waves(), Noting("train")).fit(5, out=folder / "a file"),
        "settings": lambda: sharing(waves(), [], 2 + rank),
        "shapes": lambda: sharing(fewstep.MAML(nn.Linear(1, 1 + rank)), []),
        "no tasks": lambda: fewstep.evaluate(waves(), [], distributed=True),
    }
    messages = {}
    for name, act in acts.items():
        try:
            act()
        except Exception as error:
            messages[name] = f"{type(error).__name__}: {error}"
    return messages


def killed(folder, rank):
    def die(iteration, *_):
        if rank == 1 and iteration == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    sharing(waves(), Noting("train")).fit(1000, validate_every=2, out=folder / "killed", callback=die)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo")
    results = {"failures": failures(folder, rank)}  # first, since all that follows needs the processes in step
    results |= {name: train(name, rank) for name in CASES}
    results |= {"streams": streams(rank), "resumed": resumed(folder, rank), "stopped": stopped(folder, rank)}
    results |= {"unshared": unshared(rank), "paths": agreed_paths(rank)}
    torch.save(results, folder / f"{rank}.pt")
    killed(folder, rank)
