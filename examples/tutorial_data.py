"""Made-up data for a tutorial, written to the current folder. It replaces nothing.

python examples/tutorial_data.py photos|text|tables
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

random = np.random.default_rng(0)

# The first five of each topic are for adapting, and the rest for checking.
TICKETS = {
    "billing": [
        "You charged my card twice this month",
        "Where can I download last year's invoices?",
        "The price went up and nobody told me",
        "Please refund the payment from Tuesday",
        "Can I pay by bank transfer instead?",
        "There is a fee on my statement that I don't recognise",
        "I need a receipt with our VAT number",
        "Why did I pay for shipping when it was meant to be free?",
    ],
    "delivery": [
        "My parcel has not arrived yet",
        "The tracking page has shown the same depot for a week",
        "Can you send it to my office address?",
        "The courier left the box in the rain",
        "When will my order be shipped?",
        "It says delivered, but there is nothing here",
        "Do you ship to Norway?",
        "I was out when the driver came",
    ],
    "login": [
        "I forgot my password",
        "The code that you text me never works",
        "My account is locked after three tries",
        "The reset link has expired",
        "I can't sign in since I changed my email",
        "It logs me out every few minutes",
        "What was my user name again?",
        "How do I turn off two-step verification?",
    ],
    "repair": [
        "The screen cracked on the first day",
        "It makes a grinding noise when it starts",
        "The battery no longer holds a charge",
        "One of the buttons is stuck",
        "Can you fix a broken hinge?",
        "It won't switch on any more",
        "The left speaker crackles",
        "Water got in, and now the display flickers",
    ],
    "cancelling": [
        "I want to end my subscription",
        "Please close my account for good",
        "How do I stop the plan from renewing?",
        "We no longer need the service",
        "Cancel my membership at the end of the month",
        "I am leaving for another provider",
        "What is the notice period on my contract?",
        "Don't renew me next year",
    ],
}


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


def write(name: str, rows: list[list[object]], header: str = "machine load temperature shift humidity power") -> None:
    with Path(name).open("x", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split()[: len(rows[0])], *rows])


def photos() -> None:
    Path("unsorted").mkdir()
    for name, corners in {"triangle": 3, "square": 4, "disc": 60}.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(5):
            picture(corners).save(f"photos/{name}/{number}.jpg")
        picture(corners).save(f"unsorted/some-{name}.jpg")


def text() -> None:
    *first, last = TICKETS
    write("tickets.csv", [[ticket, topic] for topic in first for ticket in TICKETS[topic][:5]], "text label")
    write("more.csv", [[ticket, last] for ticket in TICKETS[last][:5]], "text label")
    write("checked.csv", [[ticket, topic] for topic in TICKETS for ticket in TICKETS[topic][5:]], "text label")
    Path("new.txt").write_text("My package is two weeks late\nI can't get into my account\nWhat do pandas eat?\n")


def tables() -> None:
    write("machines.csv", [row for machine in range(60) for row in readings(machine, int(random.integers(20, 60)))])
    write("new-machine.csv", readings(60, 10))
    write("planned.csv", [row[:-1] for row in readings(60, 3)])
    write("later.csv", readings(60, 30))


TUTORIALS = {
    "photos": (photos, ["photos", "unsorted"]),
    "text": (text, ["tickets.csv", "more.csv", "checked.csv", "new.txt"]),
    "tables": (tables, ["machines.csv", "new-machine.csv", "planned.csv", "later.csv"]),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tutorial", choices=TUTORIALS)
make, names = TUTORIALS[parser.parse_args().tutorial]
if taken := [name for name in names if Path(name).exists()]:
    parser.exit(1, f"Nothing was written, since these are already here: {', '.join(taken)}.\n")
make()
