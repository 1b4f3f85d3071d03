"""How an adapted model reads texts, and turns them into token ids."""

import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewstep.data.seen import Seen
from fewstep.data.tables.table_files import is_table
from fewstep.data.texts import JSON_LINES, Columns, TextSet, read_labelled, read_unlabelled, text_digest, wording_digest
from fewstep.errors import FewstepError, missing_extra, option
from fewstep.inputs.format import InputFormat, Item, Kept, NearCopies, read_files
from fewstep.inputs.support import Support
from fewstep.models.sentence_encoder import PADDING, stack_windows

log = logging.getLogger("fewstep")

_MOST_UNKNOWN = 0.5  # of a text's tokens, past which the encoder cannot be said to read it


@dataclass(frozen=True)
class TextFormat(InputFormat):
    """Texts, as token ids (windows, tokens). A text that is longer than the encoder's window has several.

    Attributes:
        tokenizer: the JSON of the library tokenizers.
        text_column, label_column: those of the support set, if it was a table. Later tables are searched for them.
    """

    name = "text"
    noun = "text"
    reads_lines = True
    has_one_label = True
    exports_familiarity = True
    first_head = "logistic"
    free_dimensions = ("batch", "windows", "tokens")

    tokenizer: str = field(repr=False)
    text_column: str = ""
    label_column: str = ""
    insists: bool = False  # that a support set has `text_column`

    @property
    def batch_size(self) -> int:
        return 512

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64

    def with_text_column(self, name: str) -> Self:
        return replace(self, text_column=name, insists=True)

    def stack(self, values: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
        return stack_windows(list(map(torch.from_numpy, values))).numpy()

    def example(self, count: int) -> Tensor:
        ids = self.token_ids("This is an example, which is long enough.")[:1].repeat(2, 0)
        return self.tensor(self.stack([ids[: 2 - row % 2, : ids.shape[1] - row] for row in range(count)]))

    def describe(self) -> dict[str, Any]:
        return {"tokenizer": json.loads(self.tokenizer), "padding": PADDING}

    def token_ids(self, text: str) -> NDArray[np.int64]:
        encoding = _parsed(self.tokenizer)[0].encode(text)
        return np.array([each.ids for each in (encoding, *encoding.overflowing)], np.int64)

    def read(self, inputs: Any) -> Iterator[Item]:
        found = self.read_keeping(inputs, ())
        return ((name, each if isinstance(each, FewstepError) else each[0]) for name, each in found)

    def read_keeping(self, inputs: Any, keep: Sequence[str]) -> Iterator[tuple[str, Kept | FewstepError]]:
        """A string is a text, so that no user's text can make a program read a file. A file is given as a `Path`."""
        if isinstance(inputs, str) and not isinstance(inputs, os.PathLike):
            if (is_table(Path(inputs[-200:])) or inputs.endswith(JSON_LINES)) and os.path.isfile(inputs):  # noqa: PTH113
                raise FewstepError(f"{inputs!r} could be a text or a file. Give it in a list, or as a pathlib.Path.")
            inputs = [inputs]
        elif isinstance(inputs, dict):
            inputs = [inputs]

        def rows(source: Any) -> Iterator[tuple[str, Kept | FewstepError]]:
            for name, each in read_unlabelled(source, Columns(self.text_column, self.label_column), keep):
                if isinstance(each, FewstepError):
                    yield name, each
                    continue
                if self._is_foreign(ids := self.token_ids(each[0])):
                    log.warning("The encoder knows few characters of text %s, so its prediction is a guess.", name)
                yield name, (ids, each[1])

        are_files = isinstance(inputs, list | tuple) and all(isinstance(each, os.PathLike) for each in inputs)
        return read_files(inputs, rows) if are_files else rows(inputs)

    def read_scored(self, examples: Any, labels: Iterable[Any] | None = None, target: str = "") -> Support:
        usual = Columns(self.text_column, self.label_column)
        found = read_labelled(examples, labels, Columns(self.text_column if self.insists else "", target), usual)
        columns = found.columns if found.columns.text else usual
        signatures = np.array([(text_digest(text), wording_digest(text)) for text in found.texts], np.int64)
        own = TextFormat(self.tokenizer, *columns)
        return Support(
            own,
            self._ragged(found.texts),
            found.names,
            found.labels,
            signatures=signatures,
            distinct=True,
            texts=found.texts,
        )

    def read_support(
        self, examples: Any, labels: Iterable[Any] | None = None, target: str = "", classify: bool | None = None
    ) -> Support:
        if classify is False:
            raise FewstepError(f"A model of text predicts classes. Leave out {option('classify')}.")
        support, first = self.read_scored(examples, labels, target), dict[int, int]()
        earlier = [first.setdefault(digest, row) for row, digest in enumerate(self.digests(support).tolist())]
        if clashes := [(at, row) for row, at in enumerate(earlier) if support.labels[at] != support.labels[row]]:
            one, other = (f"{support.labels[row]!r} ({support.names[row]})" for row in clashes[0])
            raise FewstepError(
                f"{len(clashes):,} text(s) have two labels, such as {support.texts[clashes[0][0]]!r:.80}, which has "
                f"{one} and {other}. Keep one. If both are right, give them together "
                f"with a {option('separator')}."
            )
        foreign = [name for name, ids in zip(support.names, support.values, strict=True) if self._is_foreign(ids)]
        if foreign:
            text = "The encoder knows few characters of %d text(s), such as %s. A multilingual encoder would read them."
            log.warning(text, len(foreign), foreign[0])
        return support.without_copies()

    def class_names(self, classes: Sequence[Hashable]) -> Support:
        words = [re.sub(r"[_/-]+|(?<=[a-z])(?=[A-Z])", " ", str(name)).strip() or str(name) for name in classes]
        return Support(self, self._ragged(words), [f"the name {name!r}" for name in classes], list(classes))

    def show(self, support: Support, row: int) -> str:
        return support.texts[int(support.indices[row])]

    def digests(self, support: Support) -> NDArray[np.int64]:
        assert support.signatures is not None
        return support.signatures[support.indices, 0]

    def near_copies(self, support: Support, y: Tensor, scale: Sequence[float] = ()) -> NearCopies:
        assert support.signatures is not None
        keys, first = torch.from_numpy(support.signatures[support.indices, 1]), dict[tuple[int, int], int]()
        groups = [first.setdefault(pair, row) for row, pair in enumerate(zip(keys.tolist(), y.tolist(), strict=True))]
        return NearCopies(torch.tensor(groups), keys=keys)

    def find_seen(self, support: Support, seen: Iterable[Seen]) -> NDArray[np.bool_]:
        known = [part.identities[:, 0] for part in seen if part.kind == TextSet.kind]
        return np.isin(self.digests(support), list(itertools.chain(*known)))

    def _ragged(self, texts: Sequence[str]) -> NDArray[Any]:
        return np.fromiter(map(self.token_ids, texts), object, len(texts))

    def _is_foreign(self, ids: NDArray[np.int64]) -> bool:
        _, unknown, added = _parsed(self.tokenizer)
        return bool((ids == unknown).sum() > _MOST_UNKNOWN * ((ids != PADDING).sum() - added * len(ids)))


@functools.lru_cache(2)
def _parsed(tokenizer: str) -> tuple[Any, int | None, int]:
    """Return the tokenizer, its id for what it does not know, and how many tokens it adds to a text."""
    with missing_extra("text", "A model of text"):
        from tokenizers import Tokenizer
    try:
        parsed, model = Tokenizer.from_str(tokenizer), json.loads(tokenizer)["model"]
    except Exception as error:  # tokenizers raises a plain Exception
        raise FewstepError(f"The model's tokenizer cannot be read ({error}). Upgrade tokenizers.") from None
    unknown = parsed.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    return parsed, unknown, parsed.num_special_tokens_to_add(False)
