"""Made-up data for a tutorial, written to the current folder. It replaces nothing.

python examples/tutorial_data.py photos|tables
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

random = np.random.default_rng(0)


def picture(corners: int) -> Image.Image:
    image = Image.new("RGB", (160, 120), tuple(random.integers(170, 256, 3).tolist()))
    centre = (*(random.integers(-12, 13, 2) + np.array([80, 60])).tolist(), int(random.integers(28, 44)))
    ImageDraw.Draw(image).regular_polygon(
        centre, corners, random.uniform(0, 360), tuple(random.integers(0, 130, 3).tolist())
    )
    return image


def readings(machine: int, count: int) -> list[list[object]]:
    """Every machine's power rises with its load and falls with warmth, each in its own measure."""
    idle, slope, warmth = np.random.default_rng(machine).uniform((20, 10, 0), (60, 50, 0.6))
    rows = []
    for _ in range(count):
        load, temperature, shift = random.uniform(), random.normal(20, 6), random.choice(["day", "night"])
        power = idle + slope * load**2 - warmth * temperature + 3 * (shift == "night") + random.normal(0, 0.5)
        rows.append(
            [
                f"M{machine:02}",
                round(load, 3),
                round(temperature, 1),
                shift,
                round(random.uniform(), 2),
                round(power, 1),
            ]
        )
    return rows


def write(name: str, rows: list[list[object]]) -> None:
    header = ["machine", "load", "temperature", "shift", "humidity", "power"]
    with Path(name).open("x", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header[: len(rows[0])], *rows])


def photos() -> None:
    Path("unsorted").mkdir()
    for name, corners in {"triangle": 3, "square": 4, "disc": 60}.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(5):
            picture(corners).save(f"photos/{name}/{number}.jpg")
        picture(corners).save(f"unsorted/some-{name}.jpg")


def tables() -> None:
    write("machines.csv", [row for machine in range(60) for row in readings(machine, int(random.integers(20, 60)))])
    write("new-machine.csv", readings(60, 10))
    write("planned.csv", [row[:-1] for row in readings(60, 3)])
    write("later.csv", readings(60, 30))


TUTORIALS = {
    "photos": (photos, ["photos", "unsorted"]),
    "tables": (tables, ["machines.csv", "new-machine.csv", "planned.csv", "later.csv"]),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tutorial", choices=TUTORIALS)
make, names = TUTORIALS[parser.parse_args().tutorial]
if taken := [name for name in names if Path(name).exists()]:
    parser.exit(1, f"Nothing was written, since these are already here: {', '.join(taken)}.\n")
make()
