"""What a fit takes from a monitor's state: its judged people, and a sample of the others."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_mil.bags import offsets_of
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.tables.ids import matching
from lightning_mil.tables.notices import notice
from lightning_mil.verdicts.finding import content_of
from lightning_mil.verdicts.verdict import Verdict, standing

# Of the unjudged people with an alert, and of those without.
MOST_PEOPLE, MOST_POSTS, FEWEST_PEOPLE = 2000, 50_000, 100
BLANKS = {"b": False, "i": 0, "f": 0.0}  # by the kind of a column that only the table has


@dataclass(frozen=True, eq=False)
class Stream:
    people: pd.DataFrame  # a row for each person and code, in a lasting random order
    posts: pd.DataFrame  # in order of time. Of a judged person, those that the verdict is about
    verdicts: list[Verdict]  # on people and on posts
    labels: dict[str, str]  # for each code, the class that the state alerts on
    erased: Callable[[Iterable[str]], Collection[str]]  # picks them from some ids
    n_without_posts: int  # judged people whose posts the state has not kept

    @classmethod
    def from_state(cls, state: Any) -> "Stream":
        """``state`` is what ``read_state`` gives."""
        people, posts = state.people, state.posts
        judged = people[people["answer"] != ""]
        posts = _as_seen(posts[posts["text"].notna() | posts["features"].notna()], judged)
        cleared = {*judged.query("answer == 'no'")[["bag", "code"]].itertuples(index=False)}
        logged = standing(state.verdicts)
        wordings = {(each.bag, each.code): each.wording for each in logged if each.text_id is None}
        # A confirmation that was corrected leaves its marks in the log.
        verdicts = [
            each
            for each in logged
            if each.text_id is not None
            and not (each.answer == "yes" and (each.bag, each.code) in cleared)
        ]
        verdicts += [
            Verdict(bag, answer, code, reviewer="state", wording=wordings.get((bag, code), ""))
            for bag, code, answer in judged[["bag", "code", "answer"]].itertuples(index=False)
        ]
        sizes = posts["bag"].value_counts()
        people = people[people["bag"].isin(sizes.index)]
        people = people.sort_values("lot", kind="stable")
        weights = _sample(people, sizes, {each.bag for each in verdicts})
        people = people.assign(weight=people["bag"].map(weights)).dropna(subset="weight")
        posts = posts[posts["bag"].isin(weights.index)].sort_values(["bag", "time"], kind="stable")
        n_without_posts = len(set(judged["bag"]) - set(sizes.index))
        return cls(people, posts, verdicts, state.labels, state.erasures.among, n_without_posts)

    def people_of(self, code: str) -> pd.DataFrame:
        return self.people[self.people["code"] == code].set_index("bag")

    def added_to(self, table: Corpus) -> Corpus:
        """Without erased people. One who is in both is one bag, with each post once."""
        posts, ids = self.posts, table.bags["bag"]
        for of_state, of_table in matching(ids.tolist(), posts["bag"].unique().tolist()).items():
            raise InputError(
                f"The state's {of_state[:40]!r} and the table's {of_table[:40]!r} differ only in "
                "spelling. Write the table's ids as the state does."
            )
        erased = [*self.erased({*ids, *table.bags.get("person", ())})]
        is_erased = table.bags.filter(["bag", "person"]).isin(erased).any(axis=1).to_numpy()
        notes, n_lost = table.notes, self.n_without_posts
        notes["people of the table left out, as the state has erased them"] = int(is_erased.sum())
        notes["judged people of the state"] = self.people.query("answer != ''")["bag"].nunique()
        notice(notes, f"The state has kept no posts of {n_lost:,} judged people.", n_lost)
        table = table.subset(np.flatnonzero(~is_erased))
        is_new = ~pd.Index(self._subjects(table)).isin(_subjects_of(table))
        # A label says nothing of later posts that nobody has judged.
        labelled = table.bags["bag"][(table.bags.filter(regex="^label") != "").any(axis=1)]
        judged = self.people["bag"][self.people["answer"] != ""]
        return _joined(table, posts[is_new & ~posts["bag"].isin(set(labelled) - set(judged))])

    def with_unseen_posts(self, table: Corpus) -> set[str]:
        """The table's people who have a post there that the state has not shown."""
        return {bag for bag, _ in set(_subjects_of(table)) - set(self._subjects(table))}

    def _subjects(self, table: Corpus) -> list[tuple[str, Any]]:
        vectors = self.posts["features"]
        widths = {len(vector) // 4 for vector in vectors.dropna()} or {0}
        if len(vectors) and widths != {len(table.feature_names) and table.features.shape[1]}:  # type: ignore[union-attr]
            held = f"{max(widths)} numeric features" if max(widths) else "texts"
            raise InputError(f"The state holds {held}, and the table does not.")
        contents = map(content_of, self.posts["text"]) if table.features is None else vectors
        return [*zip(self.posts["bag"], contents, strict=True)]


def _as_seen(posts: pd.DataFrame, judged: pd.DataFrame) -> pd.DataFrame:
    """Each post's last version before the verdict. A yes may also rest on an earlier one."""
    seen_until = posts["bag"].map(judged.groupby("bag")["revision"].max()).fillna(np.inf)
    posts = posts[posts["revision"] <= seen_until]
    versions = posts["revision"].groupby([posts["bag"], posts["first_revision"]], dropna=False)
    is_confirmed = posts["bag"].isin(judged["bag"][judged["answer"] == "yes"])
    return posts[is_confirmed | (posts["revision"] == versions.transform("max"))]


def _subjects_of(table: Corpus) -> list[tuple[str, Any]]:
    """Each instance's bag, with what it says."""
    bags = table.bags["bag"].to_numpy(object)[table.owners]
    if table.features is not None:
        return [*zip(bags, (row.tobytes() for row in table.features), strict=True)]
    assert table.texts is not None
    return [*zip(bags, map(content_of, table.texts.to_pylist()), strict=True)]


def _sample(people: pd.DataFrame, sizes: pd.Series, judged: set[str]) -> pd.Series:
    """How many people each chosen one stands for. The next fit chooses much the same ones."""
    is_alerted = people.groupby("bag", sort=False)["was_alerted"].any()
    is_judged = is_alerted.index.isin(judged)
    weights = [pd.Series(1.0, is_alerted.index[is_judged])]
    for _, alike in is_alerted[~is_judged].groupby(is_alerted):
        n_within = (sizes[alike.index].cumsum() <= MOST_POSTS).sum()
        chosen = alike.index[: np.clip(n_within, FEWEST_PEOPLE, MOST_PEOPLE)]
        weights.append(pd.Series(len(alike) / len(chosen), chosen))
    return pd.concat(weights)


def _joined(table: Corpus, posts: pd.DataFrame) -> Corpus:
    new_ids = pd.Index(posts["bag"].unique()).difference(table.bags["bag"])
    of_people = dict.fromkeys(table.bags.filter(["bag", "group", "person"]), new_ids)
    new_bags = pd.DataFrame(of_people).reindex(columns=table.bags.columns, fill_value="")
    bags = pd.concat([table.bags, new_bags], ignore_index=True)
    instances, numbers = table.instances, np.arange(len(posts)) + 1
    added = pd.DataFrame(
        {name: [BLANKS.get(kind.kind, "")] * len(posts) for name, kind in instances.dtypes.items()}
    ).astype(instances.dtypes)
    known = {name: instances[name].max() + numbers for name in ("position", "row")}
    known |= {"id": posts["text_id"], "time": posts["time"], "timestamp": posts["timestamp"]}
    added = added.assign(**{k: np.asarray(v) for k, v in known.items() if k in instances})
    owners = np.append(table.owners, pd.Index(bags["bag"]).get_indexer(posts["bag"]))
    instances = pd.concat([instances, added], ignore_index=True)
    order = np.lexsort((instances.get("time", 0 * owners), owners))
    texts, features = table.texts, table.features
    if texts is not None:
        of_posts = pa.array(posts["text"].fillna("").tolist(), texts.type)
        texts = pa.concat_arrays([texts, of_posts]).take(order)
    if features is not None:
        vectors = np.frombuffer(b"".join(posts["features"]), np.float32)
        features = np.vstack([features, vectors.reshape(-1, features.shape[1])])[order]
    instances, offsets = (
        instances.iloc[order].reset_index(drop=True),
        offsets_of(np.bincount(owners)),
    )
    return replace(
        table, bags=bags, instances=instances, offsets=offsets, texts=texts, features=features
    )
