"""Train a conv net with an installed fewstep, and fail unless it compiled its own C++ kernels and called them.

Run it with an empty FEWSTEP_CACHE, in an environment where fewstep is installed from a wheel.
"""

import sys
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F

import fewstep

EXPECTED = {"winograd", "normalize", "stem", "spectral"}

compiled: set[Path] = set()
called: set[str] = set()


def watch(event: str, arguments: tuple) -> None:
    if event == "subprocess.Popen":
        words = list(map(str, arguments[1]))
        if "-I" in words:
            folder, source = words[words.index("-I") + 1 :][:2]
            compiled.add(Path(folder, Path(source).name).resolve())
    elif event == "ctypes.dlsym":  # a kernel's symbol is looked up when it is first called
        called.add(Path(arguments[0]._name or "").name.partition("-")[0])  # noqa: SLF001 - ctypes documents it


def losses(engine: str) -> list[float]:
    torch.manual_seed(0)
    model = fewstep.models.Conv4(1, 3, image_size=16, width=16)
    learner = fewstep.MAML(model, F.cross_entropy, steps=2, lr=0.05, preconditioner=fewstep.GAP())
    labels = torch.arange(6) % 3
    episode = fewstep.Episode(torch.rand(6, 1, 16, 16), labels, torch.rand(6, 1, 16, 16), labels)
    trainer = fewstep.Trainer(learner, [episode] * 3, batch_size=1, engine=engine)
    return [trainer.step() for _ in range(3)]


installed = Path(sysconfig.get_path("purelib"), "fewstep").resolve()
assert Path(fewstep.__file__).resolve().parent == installed, f"fewstep was imported from {fewstep.__file__}"
sys.addaudithook(watch)
native = losses("compiled")
from_wheel = {source.stem for source in compiled if source.is_relative_to(installed)}
assert from_wheel >= EXPECTED, f"These kernels were not compiled from the wheel: {sorted(EXPECTED - from_wheel)}"
assert called >= EXPECTED, f"These kernels were not called: {sorted(EXPECTED - called)}"
torch.testing.assert_close(native, losses("plain"), rtol=1e-3, atol=0)
assert native[-1] < native[0], f"The loss did not fall: {native}"
print(f"Trained a conv net with kernels built from the wheel: {', '.join(sorted(from_wheel))}.")
