"""Time one training step of the clustering paper's networks at 32 px, beside plain PyTorch in its fastest form.

    python benchmarks/backbone_step.py [--networks R2D2 ResNet12] [--device cuda] [--no-compile]

Classical training takes 64 images of 64 classes. The ridge head takes one task of 5 + 75 images. The peers run the same
loss in channels-last layout, eagerly and under `torch.compile`, with SGD.
"""

import argparse
import copy

import timing
import torch
import torch.nn.functional as F
from machine import describe
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fewstep
from fewstep.engine.allocator import keep_freed_memory

RATE = 1e-3

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--networks", nargs="+", default=["R2D2", "ResNet12"])
parser.add_argument("--device", type=torch.device, default="cpu")
parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
options = parser.parse_args()


def peer_step(model: nn.Module, head: nn.Module | None, task: fewstep.Episode, compiled: bool) -> timing.Work:
    model, head = copy.deepcopy(model).to(memory_format=torch.channels_last), copy.deepcopy(head)
    optimizer = torch.optim.SGD([*model.parameters(), *(head.parameters() if head else ())], RATE)
    x, y = torch.cat([task.support_x, task.query_x]), torch.cat([task.support_y, task.query_y])
    x, run = x.contiguous(memory_format=torch.channels_last), torch.compile(model) if compiled else model

    def step() -> float:
        outputs = run(x)
        loss = F.cross_entropy(head(outputs[:5], y[:5], outputs[5:]), y[5:]) if head else F.cross_entropy(outputs, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def fewstep_step(model: nn.Module, head: nn.Module | None, task: fewstep.Episode) -> timing.Work:
    model = copy.deepcopy(model)
    learner = fewstep.HeadLearner(model, head) if head else fewstep.Classical(model)
    return fewstep.Trainer(learner, [task], 1, optimizer="sgd", lr=RATE, clip=None).step


def measure(network: str, head: nn.Module | None) -> None:
    torch.manual_seed(0)
    model = getattr(fewstep.models, network)(3, None if head else 64).to(options.device)
    x, y = torch.rand(80 if head else 64, 3, 32, 32), torch.arange(80) % 5 if head else torch.arange(64)
    task = fewstep.Episode(x[:5], y[:5], x[5:], y[5:]).to(options.device)

    steady = copy.deepcopy(model)  # without dropout, the losses of two updates can be compared
    for layer in steady.modules():
        if isinstance(layer, nn.Dropout | fewstep.models.layers.DropBlock):
            layer.p = layer.rate = 0.0
    steps = fewstep_step(steady, head, task), peer_step(steady, head, task, compiled=False)
    torch.testing.assert_close(*([step(), step()] for step in steps), rtol=5e-3, atol=0)

    works = {"eager": peer_step(model, head, task, compiled=False)}
    if options.compile:
        works["torch.compile"] = peer_step(model, head, task, compiled=True)
    with FlopCounterMode(display=False) as counter:
        works["eager"]()
    times = timing.take_turns(works | {"fewstep": fewstep_step(model, head, task)}, rounds=5)
    print(f"\n{network}, {'ridge head' if head else 'classical'}")
    timing.show(times, timing.fastest(times, list(works)), counter.get_total_flops(), options.device)


if __name__ == "__main__":
    keep_freed_memory()  # for the peers too
    print(describe(options.device))
    for name in options.networks:
        measure(name, None)
        measure(name, fewstep.heads.Ridge().to(options.device))
