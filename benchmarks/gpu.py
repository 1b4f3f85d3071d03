"""Run the GPU tests and the GPU benchmarks within ten minutes, and write one file of results.

    python benchmarks/gpu.py [RESULTS.md] [--device cuda]

It needs only torch, and runs from a checkout. On a machine without the other libraries or a network, bring them along:

    python benchmarks/gpu.py --pack 3.12    # beforehand, for that machine's Python: fills build/gpu-libraries

Each part has a share of the time. One that overruns is stopped, and what it has printed is kept.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ROOT / "build" / "gpu-libraries"
SECONDS = 570

# What the tests and benchmarks below import, apart from torch and what comes with it.
NEEDED = ["pytest", "pytest-xdist", "hypothesis", "pillow", "safetensors", "platformdirs"]


def parts(device: str) -> dict[str, tuple[float, list[str]]]:
    """Each part's share of the time, and its command."""
    tests = ["-m", "pytest", "-q", "--tb=short", "-n", str(min(12, os.cpu_count() or 1))]
    conv = ["benchmarks/conv_step.py", "--device", device, "--methods", "MAML", "GAP", "--parts"]
    return {
        "Tests": (0.5, [*tests, "tests/test_gpu.py", "tests/test_devices.py"]),
        "Conv-4 at 28 px": (0.13, [*conv, "speed", "--sizes", "28"]),
        "Conv-4 at 84 px": (0.14, [*conv, "speed", "--sizes", "84"]),
        "The R2-D2 net and ResNet-12": (0.1, ["benchmarks/backbone_step.py", "--device", device, "--no-compile"]),
        "Memory": (0.13, [*conv, "memory"]),
    }


def pack(python: str) -> None:
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(LIBRARIES)]
    subprocess.run([*install, "--only-binary=:all:", "--python-version", python, *NEEDED], check=True)
    subprocess.run([*install, "--no-deps", "higher"], check=True)


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """Return how a Python command ended, and what it printed."""
    path = os.pathsep.join([str(ROOT / "src"), str(LIBRARIES), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    command, environment = [sys.executable, "-u", *arguments], os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as process:
        try:
            printed = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "ran out of time", process.communicate()[0]
    return "failed" if process.returncode else "passed", printed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="?", type=Path, default=Path("gpu-results.md"))
    parser.add_argument("--device", default="cuda", help="cpu checks this script, and skips the GPU tests")
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--pack", metavar="PYTHON")
    options = parser.parse_args()
    if options.pack:
        pack(options.pack)
        return 0
    end, left, endings = time.monotonic() + options.seconds, parts(options.device), []
    name = f"import torch; from benchmarks.machine import describe; print(describe(torch.device({options.device!r})))"
    ending, machine = run(["-c", name], 60)
    if ending != "passed":
        sys.exit(f"The device {options.device} cannot be used: {machine.strip().splitlines()[-1]}")
    with options.results.open("w", encoding="utf-8") as results:
        print(f"# {machine.strip()}", file=results)
        for title in list(left):
            total, (share, arguments) = sum(share for share, _ in left.values()), left.pop(title)
            seconds = (end - time.monotonic()) * share / total
            with ThreadPoolExecutor() as pool:
                # Compiling takes minutes, so the conv nets fill Inductor's cache while the tests run.
                for _, later in left.values() if title == "Tests" and options.device != "cpu" else ():
                    if "speed" in later:
                        pool.submit(run, later, seconds)
                ending, printed = run(arguments, seconds)
            endings.append(ending)
            print(f"{title}: {ending}", flush=True)
            command = " ".join(["python", *arguments])
            print(f"\n## {title}: {ending}\n\n```text\n$ {command}\n{printed}```", file=results, flush=True)
    return int(set(endings) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
