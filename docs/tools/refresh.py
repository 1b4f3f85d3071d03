"""Run the tutorials, and put their real output and pictures into the manual.

    python docs/tools/refresh.py [readme] [photos] [text] [tables] [research]

A `text` block in a tutorial is replaced by what the code block before it prints. All the data is made up.
"""

import base64
import contextlib
import io
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

DOCS = Path(__file__).resolve().parent.parent
PICTURES = DOCS / "pictures"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def shell(script: str) -> str:
    script = re.sub(r"^pip .*", "", script, flags=re.MULTILINE)
    return subprocess.run(["bash", "-ec", script], stdout=subprocess.PIPE, text=True, check=True).stdout


def run_tutorial(name: str) -> None:
    page, names, printed = DOCS / f"{name}.md", {}, ""

    def run_block(block: re.Match[str]) -> str:
        nonlocal printed
        language, code = block.groups()
        if language == "text":
            return f"```text\n{printed}```"
        if language == "sh":
            printed = shell(code)
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(code, names)
            printed = output.getvalue()
        return block[0]

    page.write_text(BLOCK.sub(run_block, page.read_text(encoding="utf-8")), encoding="utf-8")


def copy_figure(run: str, heading: str, name: str) -> None:
    """Save the figure that follows a heading in a run's report."""
    report = Path(run, "report.html").read_text(encoding="utf-8")
    encoded = re.search(rf">{heading}</h2>.*?base64,([^\"]+)", report, re.DOTALL)[1]
    (PICTURES / name).write_bytes(base64.b64decode(encoded))


def readme() -> None:
    print(shell("fewstep train --out run"))
    copy_figure("run", "Fitted sinusoids", "sinusoids.svg")


def photos() -> None:
    run_tutorial("photos")
    folders = [*sorted(Path("photos").iterdir()), Path("unsorted")]
    sheet = Image.new("RGB", (560, 64 * len(folders) + 4), "white")
    for row, folder in enumerate(folders):
        label = folder.as_posix()
        ImageDraw.Draw(sheet).text((8, 64 * row + 34), label, "black", ImageFont.load_default(15), anchor="lm")
        for column, file in enumerate(sorted(folder.iterdir())):
            sheet.paste(Image.open(file).resize((80, 60)), (140 + 84 * column, 64 * row + 4))
    sheet.quantize(128, dither=Image.Dither.NONE).save(PICTURES / "shapes.png", optimize=True)


def text() -> None:
    run_tutorial("text")


def tables() -> None:
    run_tutorial("tables")
    copy_figure("machines", "Example tasks", "machines.svg")


def research() -> None:
    run_tutorial("research")
    copy_figure("comparison", "Methods", "comparison.svg")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (readme, photos, text, tables, research)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            shutil.copytree(DOCS.parent / "examples", "examples")
            parts[name]()
