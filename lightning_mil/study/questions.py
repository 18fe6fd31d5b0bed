"""What the user asks of a study, besides its targets."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.options import as_list
from lightning_mil.study.dictionaries import read_dictionary
from lightning_mil.study.formulas import Formula
from lightning_mil.study.matching import Dictionary
from lightning_mil.verdicts.codebook import Codebook, is_typed_mapping, read_codebook

File = str | os.PathLike[str]
Concepts = Mapping[str, Sequence[str]]  # a few sentences for each construct


@dataclass(frozen=True)
class Questions:
    dictionaries: Sequence[Dictionary] = ()
    concepts: Concepts = field(default_factory=dict)
    formulas: Sequence[Formula] = ()
    files: Sequence[Path] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # that ask them again, from any folder
    weight: str | None = None  # the column of survey weights
    codebook: Codebook = field(default_factory=Codebook)  # the codes that reviewers have judged

    @classmethod
    def read(
        cls,
        dictionary: File | Sequence[File] | None = None,
        concepts: File | Mapping[str, Any] | None = None,
        estimate: str | Sequence[str] | None = None,
        weight: str | None = None,
    ) -> "Questions":
        """From the options of the same names."""
        paths = [*dict.fromkeys(map(_absolute, as_list(dictionary)))]
        if len({path.name for path in paths}) < len(paths):
            raise InputError("Two dictionaries have the same file name. Rename one.")
        formulas = [*dict.fromkeys(as_list(estimate))]
        source: Any = concepts
        if isinstance(source, str | os.PathLike) and not is_typed_mapping(source):
            source = _absolute(source)
        files = [*paths, source] if isinstance(source, Path) else paths
        options = {"dictionary": [*map(str, paths)], "concepts": source and str(source)}
        return cls(
            [*map(read_dictionary, paths)],
            {} if source is None else read_codebook(source),
            [*map(Formula, formulas)],
            files,
            {name: value for name, value in (options | {"estimate": formulas}).items() if value},
            weight,
        )

    def with_codebook(self, codebook: Codebook) -> "Questions":
        """A concept that is a code is no longer scored by its sentences alone."""
        concepts = {name: self.concepts[name] for name in self.concepts if name not in codebook}
        formulas = [Formula(formula.text, [*codebook]) for formula in self.formulas]
        return replace(self, concepts=concepts, formulas=formulas, codebook=codebook)

    @property
    def are_asked(self) -> bool:
        return bool(self.dictionaries or self.concepts or self.formulas or self.codebook)

    @property
    def formulas_of_codes(self) -> list[Formula]:
        return [each for each in self.formulas if self.codebook.keys() & set(each.names)]

    @property
    def formulas_of_labels(self) -> list[Formula]:
        return [each for each in self.formulas if each not in self.formulas_of_codes]

    def check(self, corpus: Corpus) -> None:
        if self.dictionaries and corpus.texts is None:
            raise InputError("--dictionary counts words, and this table has only features.")
        if self.concepts and corpus.features is not None:
            raise InputError("--concepts needs an encoder, and this table has its own features.")

    @contextmanager
    def advising_on_concepts(self) -> Iterator[None]:
        """A formula's name may be both a concept and a column, so only a failure tells."""
        try:
            yield
        except InputError as error:
            names = (name for formula in self.formulas for name in formula.names)
            for name in (name for name in names if name in self.concepts and name in str(error)):
                raise InputError(
                    f"{error} The concept {name!r} can stand in a formula once it has verdicts: "
                    "judge some texts with suggest or review, and give them in --data.verdicts."
                ) from error
            raise


def _absolute(file: File) -> Path:
    return Path(file).expanduser().absolute()
