"""Whether names that differ only in letter case are one, such as yes and Yes, or several, such as AA and Aa."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fewstep.data.tables import cells
from fewstep.errors import FewstepError

_WORDS = frozenset(("no", "ok", "on", "up", "in", "na", "ja", "si", "sí", "da", "mr", "ms", "dr"))
_INITIALS = ({"y", "n"}, {"m", "f"}, {"t", "f"})
_GENOTYPE = re.compile(r"(?:([a-z])\1){1,4}")


def cased_names(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the spellings of each name whose letter case may be meaningful, by the name's `cells.key`."""
    spellings = defaultdict(set)
    for name in names:
        spellings[cells.key(name)].add(cells.tidy(name))
    keys = {key for key in spellings if not cells.is_missing(key)}
    if keys in _INITIALS:
        return {}
    return {key: sorted(each) for key, each in sorted(spellings.items()) if len(each) > 1 and _may_differ(key, each)}


def are_genotypes(spellings: Iterable[str]) -> bool:
    """Whether the spellings are genotypes such as Aa or AABb, which nobody types by accident."""
    return any(_GENOTYPE.fullmatch(name.lower()) and name[::2] != name[1::2] for name in spellings)


def unclear(where: str, spellings: list[str], remedy: str = "") -> FewstepError:
    one, other = spellings[:2]
    return FewstepError(
        f"{where} has both {one!r} and {other!r}. If they are one, spell them alike. If not, give them names that "
        f"differ in more than letter case, such as '{one} 1' and '{other} 2'{remedy}."
    )


def _may_differ(key: str, spellings: set[str]) -> bool:
    """Whether the spellings may be different names. Co and co are one, but Co and CO may be cobalt and a gas."""
    if not key.isalpha() or key in _WORDS:
        return False
    return len(key) == 1 or bool(_GENOTYPE.fullmatch(key)) or (len(key) == 2 and len(spellings - {key}) > 1)
