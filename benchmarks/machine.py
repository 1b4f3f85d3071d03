"""The hardware and software that a figure was measured on."""

import os
import platform
import re
from pathlib import Path

import torch


def describe(device: torch.device | None = None) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model.group(1) if model else platform.processor()
    if device is not None and device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)}; {name}"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores), torch {torch.__version__}"
