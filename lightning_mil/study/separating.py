"""A study has two models, and neither may learn what the other is tested on.

That of the codes reads everyone's verdicts and no label. That of the labels reads only the verdicts
of a code that is named after a label, and then leaves its held-out people out, as any fit does.
"""

from dataclasses import replace

from lightning_mil.cluster.trainers import make_trainer
from lightning_mil.cluster.workers import ONE_DEVICE
from lightning_mil.corpus.table import TableSource
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import Placement
from lightning_mil.errors import InputError
from lightning_mil.options import as_list
from lightning_mil.recipes.recipe import Recipe
from lightning_mil.study.questions import Questions
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.readers import read_table
from lightning_mil.verdicts.answers import are_labels_of, lacks_labels
from lightning_mil.verdicts.codebook import ONLY_CODE, TAKEN_NAMES, Codebook
from lightning_mil.verdicts.tables import as_sources
from lightning_mil.verdicts.verdict import Verdict


def with_study_columns(recipe: Recipe, questions: Questions) -> Recipe:
    """The study reads its weights and the formulas' columns, and neither model does."""
    names = [*as_list(questions.weight), *(n for each in questions.formulas for n in each.names)]
    return replace(recipe, data=recipe.data.with_options(weight=None, study_columns=(*names,)))


def placement_of(recipe: Recipe) -> Placement:
    return Placement(make_trainer(recipe.trainer | ONE_DEVICE).strategy.root_device)


def has_labels(recipe: Recipe) -> bool:
    """Without verdicts, a table that lacks them is refused later."""
    if not recipe.data.has_verdicts:
        return True
    data = _with_optional_label(recipe.data)
    if not (codebook := Codebook.from_description(recipe.model.description)).is_named:
        return not lacks_labels(data.corpus, data.outcomes, codebook)
    return any(any(cells) for cells in data.corpus.labels.values())


def _with_optional_label(data: BagDataModule) -> BagDataModule:
    """A second table may be there for its other columns."""
    return (
        data.with_options(optional_columns=frozenset({"label"})) if data.label == "label" else data
    )


def with_codes(questions: Questions, recipe: Recipe, is_labelled: bool) -> Questions:
    """The description's codes, and the concepts that have verdicts."""
    data, concepts = recipe.data, questions.concepts
    described = Codebook.from_description(recipe.model.description)
    labels = {fold_name(outcome.name) for outcome in data.outcomes}
    codebook = Codebook(described if described.is_named else {})
    for code in (code for code in codebook if codebook[code] != concepts.get(code, codebook[code])):
        raise InputError(f"--concepts and --model.description word {code!r} in two ways.")
    if not data.has_verdicts:
        others = {code: codebook[code] for code in codebook if fold_name(code) not in labels}
        return replace(questions, concepts={**concepts, **others})
    named = {fold_name(name) for formula in questions.formulas for name in formula.names} - labels
    judged = _columns_of_verdicts(data) - {ONLY_CODE, *TAKEN_NAMES}
    if len(concepts) == 1 and not described.has_sentences:
        # A lone column of verdicts is on the lone concept, unless it only teaches the labels.
        judged |= named if is_labelled else {*map(fold_name, concepts)}
    codebook |= {name: (*concepts[name],) for name in concepts if fold_name(name) in judged}
    codebook.check_names()
    if not codebook and (not is_labelled or ONLY_CODE in named):
        codebook = described
    return questions.with_codebook(codebook)


def _columns_of_verdicts(data: BagDataModule) -> set[str]:
    return {
        fold_name(name)
        for source in as_sources(data.verdicts)
        for name in ([source.code] if isinstance(source, Verdict) else read_table(source).columns)
    }


def for_codes(data: BagDataModule, codebook: Codebook, is_labelled: bool) -> BagDataModule:
    """All bags, without labels, since those would hold some out."""
    data = _with_optional_label(data).with_options(may_lack_labels=True, codebook=codebook)
    if not is_labelled:
        return data
    assert isinstance(data, TableSource)
    columns = replace(data.columns, label=None, split=None)
    unlabelled = dict.fromkeys(("label", "bins", "classes", "covariates")) | {"target": "classes"}
    # Options such as --data.missing may still name these.
    studied = (*data.study_columns, *as_list(data.label), *as_list(data.covariates))
    return data.with_options(columns=columns, study_columns=studied, **unlabelled)


def for_labels(recipe: Recipe, codebook: Codebook) -> Recipe:
    """Without the codes that are no labels, so more verdicts on those train no fold again."""
    data, model = recipe.data, recipe.model
    described = Codebook.from_description(model.description)
    codebook = codebook or Codebook(described if described.is_named else {})
    if not codebook or (not codebook.is_named and are_labels_of(data.outcomes, codebook)):
        return recipe
    classes = {fold_name(each.name) for each in data.outcomes if each.kind != "regression"}
    kept = Codebook({code: codebook[code] for code in codebook if fold_name(code) in classes})
    if kept and "description" in model.options and model.blend_parts:
        model, data = (
            model.with_options(description=kept.description),
            data.with_options(codebook=kept),
        )
    else:
        data = (
            data.with_options(verdicts=None, trains_on_verdicts=False)
            if data.has_verdicts
            else data
        )
        if model.description and (described.is_named or not codebook.is_named):
            model = model.with_options(description=None)
    return replace(recipe, data=data, model=model)
