"""The codebook: what is asked about each text."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeGuard, runtime_checkable

import yaml

from lightning_mil.errors import InputError
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.decoding import decode
from lightning_mil.tables.readers import existing

ONLY_CODE = "verdict"  # the name of a lone description's code, and of its column in a table
MOST_CODES = 50
# A table of verdicts or of predictions has these columns beside those of the codes.
TAKEN_NAMES = (
    *("id", "bag", "text", "thread", "score", "chance", "round", "draw", "reviewer", "time"),
    *("wording", "settles", "model labelled", "group", "n texts"),
)
EXAMPLE = 'Give each name a list of sentences, as in loneliness: ["I feel alone.", "Nobody calls."]'


@runtime_checkable
class Codes(Protocol):
    """A mapping from each code's name to a sentence, or to a list of sentences."""

    def items(self) -> Iterable[tuple[str, str | Sequence[str]]]: ...


Description = str | os.PathLike[str] | Codes


class Codebook(dict[str, tuple[str, ...]]):
    """The sentences of each code, by its name. One description is a codebook of one code."""

    @classmethod
    def from_description(cls, description: Description | None) -> "Codebook":
        """From a sentence, a mapping of names to sentences, or a YAML file of one."""
        if description is None:
            return cls({ONLY_CODE: ()})
        if is_file(description):
            codebook = read_codebook(Path(description).expanduser())  # type: ignore[arg-type]
        elif isinstance(description, Mapping) or is_typed_mapping(description):
            codebook = read_codebook(description)
        elif not str(description).strip():
            raise InputError("The description is empty. Say in a sentence which texts are sought.")
        else:
            return cls({ONLY_CODE: (str(description),)})
        codebook.check_names()
        return codebook

    @property
    def is_named(self) -> bool:
        return [*self] != [ONLY_CODE]

    @property
    def has_sentences(self) -> bool:
        return any(self.values())

    @property
    def description(self) -> str | dict[str, list[str]] | None:
        """As a model stores it, with no file that could change or move."""
        if self.is_named:
            return {code: [*sentences] for code, sentences in self.items()}
        return self.wording(ONLY_CODE) or None

    def wording(self, code: str) -> str:
        return " ".join(self[code])

    def keyed(self, code: str, key: str) -> str:
        """The name of one code's metric or column."""
        return f"{code}/{key}" if self.is_named else key

    def check_names(self) -> None:
        """Each must be able to head a column of its own."""
        if len(self) > MOST_CODES:
            raise InputError(f"A codebook may have up to {MOST_CODES} codes, not {len(self):,}.")
        folded = [*map(fold_name, self)]
        for code, name in zip(self, folded, strict=True):
            if not name or not code.isprintable() or "/" in name or folded.count(name) > 1:
                raise InputError(f"The code {code!r} needs a name of its own, without a slash.")
            if name in TAKEN_NAMES:
                raise InputError(f"A code cannot be named {code!r}: tables have such a column.")


def is_file(description: Any) -> bool:
    if isinstance(description, str):
        return description.lower().endswith((".yaml", ".yml", ".json"))
    return isinstance(description, os.PathLike)


def is_typed_mapping(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.lstrip().startswith("{")


def read_codebook(source: Path | str | Mapping[str, Any]) -> Codebook:
    """From a YAML file, its text, or a mapping."""
    given, where = source, "The codebook"
    if isinstance(source, str):
        given = _parsed(source, where)
    if isinstance(source, Path):
        given, where = _parsed(decode(existing(source), None).text, str(source)), str(source)
    if not (isinstance(given, Mapping) and given):
        raise InputError(f"{where}: no concept is named. {EXAMPLE}")
    codebook = Codebook()
    for name, typed in given.items():
        texts = [typed] if isinstance(typed, str) else typed
        is_list = isinstance(texts, list | tuple) and texts
        if not (is_list and all(isinstance(each, str) and each.strip() for each in texts)):
            raise InputError(
                f"{where}: {name!r} has no plain list of sentences. {EXAMPLE} A sentence with a "
                "colon or a comma needs the quotes."
            )
        codebook[str(name)] = tuple(texts)
    return codebook


def _parsed(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _AsTyped)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{where} cannot be read: {cause}. {EXAMPLE}") from error


class _AsTyped(yaml.BaseLoader):
    """It takes "no" as a word, and refuses a name that would replace an earlier one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for name in (name for name in names if names.count(name) > 1):
            raise yaml.YAMLError(f"{name!r} is named twice")
        return super().construct_mapping(node, deep)
