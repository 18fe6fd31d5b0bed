"""Each public option, set alone, changes the result or is refused."""

import numpy as np
import pandas as pd
import pytest

from lightning_mil import InputError, data, nn, tasks
from lightning_mil.options import parameters_of
from tests import corpora
from tests.tasks.test_own_selector import HighFeature, Outlying

pytestmark = pytest.mark.usefixtures("short_epochs")

ONLY_SPEED_OR_PLACE = {"cache_dir", "gradient_checkpointing"}
# For each option, a value that is no class's default.
LONG = " w2" * 40  # it makes several passages
OF_MODELS = {
    **{"learning_rate": 0.02, "weight_decay": 0.5, "epochs": 4, "patience": 1, "monitor": "loss"},
    **{"max_grad_norm": 1e-7, "blend": ["calibration"], "interval": 0.8, "bag_size": 2},
    **{"pooling": nn.Max(), "bottleneck": 3, "hidden_size": 3, "dropout": 0.1, "n_samples": 3},
    **{"average_probabilities": True, "warmup_epochs": 0, "policy_sizes": [3], "members": 3},
    **{"policy_learning_rate": 0.05, "feature_dropout": 0.1, "alert": {"label": "dog"}},
    **{"policy": Outlying(), "reward": HighFeature(), "scheduler": "exponential"},
    **{"balanced_sampling": False, "sampler": "static", "core": "ensemble", "epsilon": 0.9},
    **{"policy_input": "autoencoder", "beta": 5.0, "classifier_learning_rate": 0.01},
    **{"policy_batch_size": 4, "pretrain_epochs": 1, "token_pooling": "first", "max_length": 3},
    **{"frozen_layers": 0, "encoder_learning_rate": 0.01, "encoder_batch_size": 4, "accumulate": 2},
    **{"update_policy": True, "instance_weight": 0.1, "alpha": 1e-3, "similarity": False},
    **{"vocabulary_size": 20, "word_size": 3, "n_maps": 3, "word_window": 2, "k": 1},
    **{"sentence_window": 2, "decay": 0.1, "rescale_words": False, "selection": "random"},
    **{"description": "purr", "neutral_terms": ["purr"]},
}
OF_TABLES = {
    **{"bag": "site_bag", "text": "other", "label": "size", "group": "site_bag", "features": "at"},
    **{"sentences": True, "split_column": "part", "subgroup": "site", "context": "site"},
    **{
        "witness": "witness",
        "header": False,
        "encoding": "latin-1",
        "missing": "owl",
        "time": "at",
    },
    **{"layers": "lower", "passages": False},
    **{"day_first": True, "split_by_time": True, "instance_label": "witness", "max_length": 3},
    **{"token_pooling": "first", "target": "median", "bins": [1.5], "min_texts": 9, "max_texts": 4},
    **{"batch_size": 4, "folds": 3, "fold": 1, "seed": 5, "classes": ["dog", "cat"]},
    **{"covariates": "site", "min_words": 85, "static": True, "precision": "fp32"},
    **{"time_format": "%y/%m/%d", "types": {"label": "number"}, "id": "at"},
    **{"sheet": "Posts", "as_typed": "other", "weight": "at", "labels_key": "site_bag"},
    **{"thread": "site", "parent": "other", "reworded": True, "state": "no-such-state"},
    "verdicts": pd.DataFrame({"id": [2, 3], "verdict": ["yes", "no"]}),
}
OF_DATA_SETS = {
    "ToxicDataModule": {"witnesses": 2, "super_bag_size": 20, "bags_seed": 3},
    "CongressDataModule": {
        "label": "gender",
        "first_congress": 109,
        "last_congress": 108,
        "split_by": "bag",
    },
    "IMDbDataModule": {"label": "rating", "train_reviews": 20, "test_reviews": 6},
    "MFQDataModule": {"label": "Purity", "target": "regression", "min_texts": 22, "max_texts": 5},
    "StateOfTheUnionDataModule": {"n_bags": 20},
}


def table(n_bags=36):
    rows = corpora.posts(n_bags, classes=("cat", "dog", "dog", "owl"))
    number = rows["bag"].str[1:].astype(int)
    return rows.assign(
        text=rows["text"] + " caf\xe9. Another w1 sentence." + np.where(rows.index % 50, "", LONG),
        other=rows["text"].str[::-1],
        size=number % 2,
        site_bag=number // 8 * 4 + number % 4,
        part=np.select([number < 16, number < n_bags - 4], ["train", "val"], "test"),
        at=np.random.default_rng(0).permutation(len(rows)),
    )


def outcome(new_model, new_data):
    """All that a user can see of a fit, or None if it is refused."""
    try:
        task = corpora.trained(new_model(), module := new_data(), num_sanity_val_steps=0)
    except InputError:
        return None
    weights = [
        value.flatten().tolist() for key, value in task.state_dict().items() if "model." in key
    ]
    corpus = module.split.corpus
    threads = list(corpus.instances.get("thread", ()))
    return repr((weights, task.history, corpus.further_hashes, threads))


def changes_nothing(options, fit):
    usual = fit()
    assert usual is not None
    return [name for name, value in options.items() if fit(**{name: value}) == usual]


@pytest.mark.parametrize("name", [name for name in tasks.__all__ if name != "BagTask"])
def test_each_option_of_a_model(name, encoder, tmp_path):
    kind, rows = getattr(tasks, name), table(48)
    # Labels that are mostly noise, so that patience runs out and the loss stalls.
    shuffled = rows.assign(
        label=np.array(["cat", "dog", "dog"])[rows["bag"].factorize()[0] % 5 % 3]
    )
    base = {"pretrain_epochs": 2, "members": 2, "learning_rate": 0.05, "patience": 9}
    base |= {} if name == "MeanMLP" else {"bag_size": 3}
    base = {key: value for key, value in base.items() if key in parameters_of(kind)}
    values = OF_MODELS | {"encoder": corpora.write_encoder(tmp_path / "other", seed=1)}
    values["decoder"] = name in ("ReinforcedMIL", "FineTunedMIL")
    left = parameters_of(kind).keys() - ONLY_SPEED_OR_PLACE
    # What chooses an epoch shows only in a longer fit, and only on some curves.
    for seed, epochs in enumerate([2, 9, 9, 9, 9, 9]):
        module = data.TableDataModule(
            shuffled, encoder=encoder, batch_size=8, split_column="part", seed=seed
        )

        def fit(module=module, usual=base | {"epochs": epochs}, **own):
            return outcome(lambda: kind(**usual | own), lambda: module)

        left = left and changes_nothing({key: values[key] for key in left}, fit)
    assert not left


def test_each_option_of_a_table(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_mil.text.encoders.loading.has_fast_bf16", lambda device: True)
    for name, rows in {"t": table(), "other": table(40)}.items():
        rows.to_csv(f"{name}.csv", index=False)
    labels = table().drop_duplicates("bag")[["bag", "size"]].rename(columns={"size": "label"})
    values = OF_TABLES | {"path": "other.csv", "labels": labels}
    values["encoder"] = corpora.write_encoder(tmp_path / "other", seed=1)
    options = {  # test_no_leak.py has the tables on which overlap acts
        key: values[key]
        for key in parameters_of(data.TableDataModule).keys() - ONLY_SPEED_OR_PLACE - {"overlap"}
    }
    options["encoding"] = "utf-16"

    def fit(**own):
        model = lambda: tasks.ReinforcedMIL(epochs=1, members=1, bag_size=3, blend=[])  # noqa: E731
        return outcome(
            model,
            lambda: data.TableDataModule(
                **{"path": "t.csv", "encoder": encoder, "overlap": "allow"} | own
            ),
        )

    assert not changes_nothing(options, fit)


@pytest.mark.usefixtures("short_addresses")
@pytest.mark.parametrize("name", OF_DATA_SETS)
def test_each_option_of_a_data_set(name, tmp_path):
    kind, congress = getattr(data, name), corpora.write_congress(tmp_path / "hein")
    sources = {"Toxic": corpora.comments, "IMDb": corpora.reviews, "MFQ": corpora.participants}
    source = sources.get(name.removesuffix("DataModule"), lambda: str(congress))
    base = {"n_bags": 30} if "n_bags" in parameters_of(kind) else {"path": source()}
    own = parameters_of(kind).keys() - parameters_of(kind.__base__).keys()
    assert own - {"path", "ages"} <= OF_DATA_SETS[name].keys()  # test_data_sets.py varies those two

    def split(**options):
        try:
            return kind(**base | options).split.fingerprint
        except InputError:
            return None

    assert not changes_nothing(OF_DATA_SETS[name], split)
