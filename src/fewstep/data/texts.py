"""Reading texts: from a table, JSON Lines, class folders of .txt files, a file with one on each line, or strings."""

import hashlib
import io
import json
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewstep.data.digests import Identities, digest_of
from fewstep.data.examples import pairs
from fewstep.data.groups import Groups, assign_splits
from fewstep.data.images import manifest
from fewstep.data.images.image_formats import SUFFIXES
from fewstep.data.tables import cells
from fewstep.data.tables.table import Table, from_frame, from_records
from fewstep.data.tables.table_files import is_table, open_table, read_lines
from fewstep.data.tables.targets import labelled, usual_spellings
from fewstep.errors import FewstepError, advice, has_flag, option

log = logging.getLogger("fewstep")

MAX_CHARACTERS = 100_000
JSON_LINES = (".jsonl", ".ndjson", ".json")
# A column with one of the first names is taken at once, and one with a later name if it is the only such.
TEXT_NAMES = (
    ("text", "sentence"),
    ("texts", "utterance", "message", "review", "query", "question", "body", "content", "comment", "tweet", "document"),
)
_LABEL_NAMES = (("label", "labels"), ("class", "category", "target", "intent", "sentiment", "topic", "tag", "tags"))
_KNOWN_NAMES = [name for names in (*TEXT_NAMES, *_LABEL_NAMES) for name in names]


class Columns(NamedTuple):
    """The names of a table's columns of texts and of labels, or empty to find them."""

    text: str = ""
    label: str = ""


class LabelledTexts(NamedTuple):
    names: list[str]
    texts: list[str]
    labels: list[Any]
    columns: Columns = Columns()


class TextSet(Groups):
    """Texts in classes, which are named by their labels as text."""

    kind = "text"

    def __init__(self, texts: Sequence[str], labels: Sequence[Any], split_seed: int, held_out: int) -> None:
        spellings = usual_spellings(map(str, labels), "The labels", images=False)
        classes: dict[str, dict[int, str]] = {}
        for text, label in zip(texts, labels, strict=True):
            classes.setdefault(spellings[str(label)], {}).setdefault(text_digest(text), text)
        sizes = {name: len(classes[name]) for name in sorted(classes)}
        super().__init__(sizes, assign_splits(sizes, {}, split_seed, held_out))
        self.values = np.array([text for name in sizes for text in classes[name].values()], object)

    def fingerprints(self) -> dict[str, str]:
        if not self._hashes:
            self._hashes = {name: hashlib.sha256(self.identities(name).data).hexdigest()[:16] for name in self.rows}
        return self._hashes

    def identities(self, name: str) -> Identities:
        return np.array([[text_digest(self.values[row])] for row in self.rows[name]], np.int64)

    def _alternative(self) -> str:
        return "To classify into these classes themselves, no training is needed: adapt a sentence encoder to them."


def text_digest(text: str) -> int:
    """Equal for texts that differ only in spacing, letter case or Unicode form."""
    return digest_of(cells.key(text).encode())


def wording_digest(text: str) -> int:
    """Also equal for texts that differ in punctuation."""
    return text_digest("".join(" " if unicodedata.category(each)[0] == "P" else each for each in text))


def read_labelled(examples: Any, labels: Iterable[Any] | None, given: Columns, usual: Columns) -> LabelledTexts:
    """Read texts with their labels. The `given` columns must be there, and the `usual` ones are taken if they are."""
    if isinstance(examples, str | os.PathLike) and Path(examples).is_dir():
        return _class_folders(Path(examples))
    examples = list(examples) if isinstance(examples, Iterator) else examples
    if (table := as_table(examples, [*given, *usual])) is None:
        texts, labels = pairs(examples, labels)
        names = [f"Text {number}" for number in range(1, len(texts) + 1)]
        if missing := [
            name for name, label in zip(names, labels, strict=True) if cells.from_value(label) in (None, "")
        ]:
            raise FewstepError(f"{missing[0]} has no label. Fill it in, or remove the text.")
        _check_are_texts(texts := list(map(checked_text, texts, names)), "The list")
        return LabelledTexts(names, texts, labels)
    rows = table.whole()
    if labels is not None:
        column, found, name = (
            text_column(table, given.text, usual.text),
            list(zip(*pairs(rows, labels), strict=True)),
            "",
        )
    else:
        place = _find(table, given.label, usual.label, _LABEL_NAMES)
        column = text_column(table, given.text, usual.text, place)
        place = _only_other(table, column, "labels", "target") if place is None else place
        found, name = labelled(table, rows, place, images=False), table.columns[place]
        if table.typed and all(isinstance(row.values[place], int) for row, _ in found):
            found = [(row, row.values[place]) for row, _ in found]
    texts = [checked_text(cells.text(row.values[column]), table.where(row)) for row, _ in found]
    names, labels = [table.where(row) for row, _ in found], [label for _, label in found]
    manifest.check_classes(map(str, labels), f"The labels in {table.name}", "text")
    return LabelledTexts(names, texts, labels, Columns(table.columns[column], name))


def read_unlabelled(
    source: Any, usual: Columns, keep: Sequence[str]
) -> Iterator[tuple[str, tuple[str, Sequence[Any]] | FewstepError]]:
    """Yield the name of each text in one source, with the text and its cells in `keep`, or with its error."""
    path = Path(source) if isinstance(source, os.PathLike) else None
    has_lines = isinstance(source, io.TextIOBase) or (path and path.suffix.lower() == ".txt" and not path.is_dir())
    table = None if has_lines or (path and path.is_dir()) else as_table(source, [*usual, *keep])
    if table is None and keep:
        raise FewstepError(f"Only a table has columns to copy. Leave out {option('keep')}.")
    if table is not None:
        column = text_column(table, "", usual.text)
        kept = [table.require(name, f"Leave it out of {option('keep')}.") for name in keep]

    def read(name: str, given: Any) -> tuple[str, Sequence[Any]]:
        if table is None:
            return (_document(given) if isinstance(given, Path) else checked_text(given, f"Text {name}")), ()
        table.check(given)
        return checked_text(cells.text(given.values[column]), table.where(given)), [given.values[at] for at in kept]

    items: Iterable[tuple[Any, Any]]
    if table is not None:
        items = ((row.number, row) for row in table.rows())
    elif has_lines:
        items = (each for each in enumerate(read_lines(path) if path else source, 1) if each[1].strip())
    else:
        items = ((file, file) for file in _text_files(path)) if path else enumerate(source, 1)
    for name, given in items:
        try:
            yield str(name), read(str(name), given)
        except FewstepError as error:
            yield str(name), error


def checked_text(text: Any, where: str) -> str:
    if not isinstance(text, str) and cells.from_value(text) is not None:
        raise FewstepError(f"{where} is of the type {type(text).__name__}, and this model reads text. Give strings.")
    if not isinstance(text, str) or not cells.tidy(text):
        raise FewstepError(f"{where} has an empty text. Fill it in, or remove it.")
    if len(text) > MAX_CHARACTERS:
        raise FewstepError(f"{where} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    if re.search(r"[\x00\ud800-\udfff]", text):
        raise FewstepError(f"{where} holds bytes that are not text. Save it as UTF-8.")
    return text.strip().replace("\N{NO-BREAK SPACE}", " ")


def as_table(source: Any, wanted: Iterable[str] = ()) -> Table | None:
    """Open a file, a data frame or a list of dicts. Anything else in memory gives None."""
    if hasattr(source, "iloc") and source.ndim == 2:
        return from_frame(source)
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping) or (not isinstance(source, Iterable) and not hasattr(source, "__getitem__")):
            raise FewstepError(f"This model reads text, and not a {type(source).__name__}. Give strings or a table.")
        has_rows = isinstance(source, list | tuple) or hasattr(source, "column_names")
        return from_records(source) if has_rows and len(source) and isinstance(source[0], Mapping) else None
    if (path := Path(source)).suffix.lower() in JSON_LINES and path.is_file():
        return _json_lines(path)
    if path.exists() and not is_table(path):
        raise FewstepError(f"{path} is not text that this model reads. Give a CSV, TSV, Parquet, .jsonl or .txt file.")
    return open_table(path, [name for name in wanted if name] + _KNOWN_NAMES)


def text_column(table: Table, given: str, usual: str, label: int | None = None) -> int:
    column = _find(table, given, usual, TEXT_NAMES)
    if column is None and len(table.columns) == 1:
        raise FewstepError(
            f"{table.name} starts with {table.columns[0]!r:.60}, which may be a header or a text. Make its first line "
            "'text', or save the texts alone in a .txt file."
        )
    column = _only_other(table, label, "texts", "text") if column is None else column
    if column == label:
        raise FewstepError(f"The column {table.columns[column]!r} cannot hold both the texts and the labels.")
    _check_are_texts([row.cells[column] for row in table.sample()], f"{table.name}, column {table.columns[column]!r},")
    return column


def _check_are_texts(texts: Sequence[str], where: str) -> None:
    others: dict[str, Callable[[str], object]] = {
        "lists images": lambda text: text.lower().endswith(SUFFIXES) and " " not in text[-12:],
        "has numbers": cells.is_number,
        "has lists or records": re.compile(r"""\[\s*(-?\d|["']).*[\d"'.]\s*\]|\{'.*\}""", re.DOTALL).fullmatch,
    }
    for what, is_other in others.items():
        if 2 * sum(bool(is_other(text)) for text in texts) > len(texts):
            raise FewstepError(f"{where} {what}, and this model reads text. Give texts, or use another model.")


def _find(table: Table, given: str, usual: str, names: Sequence[Sequence[str]]) -> int | None:
    if given:
        return table.require(given, "Name another.")
    for tier in ([cells.key(usual)] if usual else [], *names):
        if found := [at for at, name in enumerate(table.columns) if cells.key(name) in tier]:
            return found[0] if len(found) == 1 else None
    return None


def _only_other(table: Table, taken: int | None, what: str, setting: str) -> int:
    others = [at for at, name in enumerate(table.columns) if at != taken and cells.key(name) not in ("", "id")]
    if taken is None or len(others) != 1:
        listed = ", ".join(f"{name:.40}" for name in table.columns[:12])
        other = f", or give {option(setting)}" if has_flag(setting) or advice("", "in Python") else ""
        raise FewstepError(
            f"Which column of {table.name} holds the {what}? Name it {what[:-1]!r} in the header{other}. The header "
            f"has: {listed}."
        )
    return others[0]


def _json_lines(path: Path) -> Table:
    """Read an object from each line, or one list of objects."""
    lines = [each for each in enumerate(read_lines(path), 1) if each[1].strip()]
    if not lines:
        raise FewstepError(f"{path} is empty. Give a JSON object on each line.")
    is_list, records = lines[0][1].lstrip().startswith("["), list[dict[str, Any]]()
    for number, text in [(1, "".join(text for _, text in lines))] if is_list else lines:
        try:
            records += [dict(each.items()) for each in (json.loads(text) if is_list else [json.loads(text)])]
        except (ValueError, AttributeError, RecursionError):
            problem = " is not a JSON list of objects" if is_list else f", line {number} is not a JSON object"
            raise FewstepError(f'{path}{problem}. An object reads like {{"text": "…", "label": "…"}}.') from None
    table = from_records(records)
    return Table(str(path), table.columns, table.rows, lambda _: len(records))


def _class_folders(path: Path) -> LabelledTexts:
    files = _text_files(path)
    labels = [file.parent.relative_to(path).as_posix() for file in files]
    if set(labels) == {"."}:
        raise FewstepError(f"{path} has no class folders. Put the .txt files of each class in a folder of its own.")
    if loose := [file for file in files if file.parent == path]:
        log.warning("Leaving out %d file(s) that are in no class's folder, such as %s.", len(loose), loose[0])
    files, labels = [file for file in files if file.parent != path], [label for label in labels if label != "."]
    if splits := [label for label in labels if re.match(r"(train|val|valid|validation|test)/", label, re.IGNORECASE)]:
        raise FewstepError(f"{path} is split into folders. Give one of them, such as {path / splits[0].split('/')[0]}.")
    used = {label.split("/")[0] for label in labels}
    if empty := [
        each for each in sorted(path.iterdir()) if each.is_dir() and _shown(each.name) and each.name not in used
    ]:
        raise FewstepError(f"{empty[0]} holds no .txt file. Add texts of that class, or remove the folder.")
    usual = usual_spellings(labels, str(path), images=False)
    return LabelledTexts(list(map(str, files)), list(map(_document, files)), [usual[label] for label in labels])


def _text_files(folder: Path) -> list[Path]:
    files = [each for each in sorted(folder.rglob("*")) if all(map(_shown, each.relative_to(folder).parts))]
    if not (texts := [each for each in files if each.suffix.lower() == ".txt" and each.is_file()]):
        held = "images" if any(each.suffix.lower() in SUFFIXES for each in files) else "no .txt file"
        raise FewstepError(f"{folder} holds {held}, and this model reads text. Give another folder or model.")
    if others := [each for each in files if each.is_file() and each.suffix.lower() != ".txt"]:
        log.warning("Leaving out %d file(s) that do not end in .txt, such as %s.", len(others), others[0])
    return texts


def _shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _document(path: Path) -> str:
    if (size := path.stat().st_size) > 4 * MAX_CHARACTERS + 4:
        raise FewstepError(f"{path} has {size:,} bytes, and a text may have {MAX_CHARACTERS:,} characters. Split it.")
    return checked_text("".join(read_lines(path)), str(path))
