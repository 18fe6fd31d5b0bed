"""An unknown choice is an error, and so is an option that would have no effect."""

import numpy as np
import pytest
import torch

import lightning_mil
from lightning_mil import InputError, MILClassifier, nn, tasks
from lightning_mil.data import CongressDataModule, TableDataModule
from tests.corpora import point_data, points, posts, streams, trained


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        (TableDataModule, {"target": "clases"}, "Did you mean 'classes'"),
        (TableDataModule, {"target": {"label": "medain"}}, "Did you mean 'median'"),
        (TableDataModule, {"token_pooling": "max"}, "no choice 'max'"),
        (TableDataModule, {"time": ["day", "hour"]}, "time takes str"),
        (TableDataModule, {"sentences": "false"}, "sentences takes bool"),
        (CongressDataModule, {"split_by": "people"}, "Choose from 'person', 'bag'"),
        (tasks.ReinforcedMIL, {"monitor": "val/score"}, "Did you mean 'score'"),
        (tasks.ReinforcedMIL, {"feature_dropout": 1}, "below 1"),
        (tasks.ReinforcedMIL, {"alert": {"precision": "high"}}, "precision takes float"),
        (tasks.SupervisedMIL, {"selection": "al"}, "Did you mean 'all'"),
        (tasks.SupervisedMIL, {"pooling": "Max"}, "takes an instance"),
        (tasks.PaperRLMIL, {"sampler": "statc"}, "Did you mean 'static'"),
        (tasks.FineTunedMIL, {"selection": "all"}, "no choice 'all'"),
    ],
)
def test_a_value_of_the_wrong_kind(kind, options, said):
    with pytest.raises(InputError, match=said):
        kind(**options)


def test_numpy_scalars_tuples_and_paths_are_taken(tmp_path, without_reports):
    data = point_data(points(40), cache_dir=tmp_path, seed=np.int64(1), missing=(-99,))
    model = tasks.ReinforcedMIL(
        epochs=np.int64(1), learning_rate=np.float32(0.01), blend=("features",)
    )
    assert lightning_mil.fit(data, "run", model) == lightning_mil.fit(data, "run", model)


TABLE = points(30).assign(part=lambda t: np.where(t["bag"] < 20, "train", "test"), text="w1")


@pytest.mark.parametrize(
    ("name", "model", "data"),
    [
        ("data.split_column", tasks.ReinforcedMIL(), {"split_column": "part", "folds": 3}),
        *(
            ("data.instance_label", kind(), {"instance_label": "witness"})
            for kind in (
                tasks.SupervisedMIL,
                tasks.MeanMLP,
                tasks.PaperRLMIL,
                tasks.InstanceTransfer,
            )
        ),
        ("model.interval", tasks.ReinforcedMIL(interval=0.9), {}),
        ("model.pooling", tasks.MeanMLP(pooling=nn.Attention()), {}),
        ("model.bag_size", tasks.SupervisedMIL(selection="all", bag_size=3), {}),
        ("data.day_first", tasks.ReinforcedMIL(), {"day_first": True}),
        ("data.sentences", tasks.ReinforcedMIL(), {"sentences": True, "text": "text"}),
        ("data.encoder", tasks.ReinforcedMIL(), {"encoder": "FacebookAI/roberta-base"}),
        ("data.max_length", tasks.ReinforcedMIL(), {"max_length": 16}),
        ("data.token_pooling", tasks.ReinforcedMIL(), {"token_pooling": "first"}),
        ("data.static", tasks.ReinforcedMIL(), {"static": True}),
    ],
)
def test_an_option_without_effect(name, model, data):
    with pytest.raises(InputError, match=f"--{name} has no effect"):
        trained(model, point_data(TABLE, **data), max_steps=1)


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [
        ("monitor", "--alert.precision=0.5", "alert"),
        ("predict", "--model.epochs=1", "model.epochs"),
        ("predict", "--blend=[words]", "blend"),
        ("predict", "--model.interval=0.8", "model.interval"),
        ("test", "--data.max_length=8", "data.max_length"),
        ("test", "--data.folds=3", "data.folds"),
        ("predict", "--data.overlap=drop", "data.overlap"),
        ("predict", "--data.day_first", "data.day_first"),
        ("export", "--model.bag_size=2", "model.bag_size"),
    ],
)
def test_a_trained_model_takes_no_option_of_training(command, option, name, run, refusal):
    streams(4).assign(label="cat").to_csv("new.csv", index=False)
    rest = ["--out=exported"] if command == "export" else ["--data.path=new.csv"]
    line = refusal(command, "--run", run, *rest, option)
    assert name in line


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["compare", "--methods=tfidf,default", "--model.epochs=2"], "--model.epochs"),
        (["compare", "--methods=full", "--model.bag_size=2"], "--model.bag_size"),
        (["compare", "--methods=tfidf", "--data.folds=3"], "--data.folds"),
        (["analyze", "--data.folds=3"], "--data.folds"),
        (["analyze", "--data.split_column=site"], "--data.split_column"),
        (["fit", "--convnet=DocumentConvNet"], "--data.encoder"),
    ],
)
def test_a_command_takes_no_option_that_it_would_drop(arguments, name, posts_arguments, refusal):
    posts(40).assign(site=lambda t: t["site"].map({"a": "train", "b": "test"})).to_csv("t.csv")
    line = refusal(*arguments, *posts_arguments, "--data.path=t.csv", "--out=d")
    assert name in line
    assert "no effect" in line


def test_a_comparison_gives_each_method_the_options_that_it_can_use(cli):
    TABLE.to_csv("t.csv", index=False)
    options = ["--model.bag_size=3", "--model.epochs=1", "--data.instance_label=witness"]
    printed = cli(
        "compare",
        "--data.path=t.csv",
        "--data.features=f*",
        "--methods=full,rl",
        *options,
        "--out=d",
    )
    assert printed.err.count(", seed ") == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--hide_text", "--data.static", "--trainer.deterministic"], True),
        (["--hide_text", "true", "--data.static", "true", "--trainer.deterministic=true"], True),
        (
            ["--hide_text=false", "--data.static", "false", "--trainer.deterministic", "false"],
            False,
        ),
    ],
)
def test_a_switch_takes_both_forms(flags, expected):
    from lightning_mil.cli.parsing import parse

    config = parse("fit", [*flags, "--out=run"]).config
    assert [config.hide_text, config.data.init_args.static, config.trainer.deterministic] == [
        expected
    ] * 3


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, torch.tensor])
def test_the_estimator_reads_vectors_as_vectors(form):
    bags = [form(bag) for bag in points(80).filter(like="f").to_numpy(copy=True).reshape(80, 12, 8)]
    labels = np.arange(80) % 2
    estimator = MILClassifier(bag_size=3, epochs=6).fit(bags[:60], labels[:60])
    assert estimator.score(bags[60:], labels[60:]) > 0.85


@pytest.mark.parametrize("bags", [np.ones((2, 3, 4)), np.ones((2, 3))])
def test_a_model_of_texts_takes_no_numbers(bags, run):
    with pytest.raises(InputError, match="reads texts"):
        lightning_mil.load(run).predict(bags)
