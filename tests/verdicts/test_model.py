"""One model from a description, verdicts and labels, in any mixture."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from sklearn.metrics import f1_score, roc_auc_score

import lightning_mil
from lightning_mil import InputError, ModelWarning
from lightning_mil.cli.main import main
from lightning_mil.data import TableDataModule
from lightning_mil.data.view import DataView
from lightning_mil.tasks import FineTunedMIL, ReinforcedMIL
from lightning_mil.verdicts.judged import JudgedTexts
from tests.corpora import plain_trainer, point_data, points, trained
from tests.processes import on_two_ranks, run_command
from tests.verdicts.worlds import DESCRIPTION, forum, judged

NEW = forum(45, seed=1)
PEOPLE = NEW.groupby("bag", sort=False).agg({"text": list, "truth": "first"})


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("verdicts")
    judged(forum()).to_csv(folder / "posts.csv", index=False)
    return [
        f"--data.path={folder}/posts.csv",
        f"--data.encoder={encoder}",
        f"--data.cache_dir={folder}/c",
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory, arguments):
    out = tmp_path_factory.mktemp("run")
    knowledge = ["--data.instance_label=verdict", f"--model.description={DESCRIPTION}"]
    assert (
        main(["fit", *arguments, *knowledge, "--alert.label=1", f"--out={out}", "--traceback"]) == 0
    )
    return out


def test_verdicts_alone_give_a_model_of_new_people(run):
    model = lightning_mil.load(run)
    assert model.labels == ["0", "1"]
    assert (
        f1_score(PEOPLE["truth"].astype(str), model.predict(PEOPLE["text"]), average="macro") > 0.9
    )
    evidence = model.explain(PEOPLE["text"])
    assert roc_auc_score(NEW["rude"], evidence["score_1"]) > 0.95
    logits = np.log(model.predict_proba(PEOPLE["text"]))
    sums = evidence.groupby("bag", sort=False)[["score_0", "score_1"]].sum().to_numpy()
    np.testing.assert_allclose(np.diff(sums), np.diff(logits), atol=1e-4)
    assert "Precision and recall on texts are not known" in (run / "report.html").read_text()


def test_the_commands_take_such_a_run(run, cli, refusal):
    NEW.assign(label=NEW["truth"]).to_csv("new.csv", index=False)
    cli("predict", "--run", run, "--output=own.csv")
    pd.testing.assert_frame_equal(*map(pd.read_csv, ("own.csv", run / "predictions.csv")))
    assert len(pd.read_csv("own.csv")) == 80
    cli("explain", "--run", run, "--data.path=new.csv", "--out=explained")
    cli("monitor", "--run", run, "--data.path=new.csv", "--output=alerts.csv")
    alerts = pd.read_csv("alerts.csv").set_index("bag")["alert"]
    assert (alerts[PEOPLE.index] == PEOPLE["truth"]).mean() > 0.85
    assert "No precision is promised" in (run / "report.html").read_text()
    with pytest.raises(InputError, match="needs labels of bags"):
        lightning_mil.load(run).monitor(NEW, alert={"precision": 0.5})
    cli("test", "--run", run, "--data.path=new.csv", "--output=scores.json")
    assert json.loads(Path("scores.json").read_text())["test/auroc"] > 0.95
    assert "without labels" in refusal("test", "--run", run)


def test_only_people_with_a_verdict_would_flatter_a_test(run, cli, capsys):
    forum().rename(columns={"truth": "label"}).to_csv("same.csv", index=False)
    assert main(["test", f"--run={run}", "--data.path=same.csv"]) == 1
    assert "8 of these 80 bags" in capsys.readouterr().err
    cli("test", "--run", run, "--data.path=same.csv", "--data.overlap=drop")


def test_the_export_predicts_the_same(run, cli):
    cli("export", "--run", run, "--without_alerts=true", "--out=export")
    exported = runpy.run_path("export/example.py")["Model"](Path("export"))
    bags = [*PEOPLE["text"][:6], ["w1 w2"], ["w3 w4 w5 w6 . " * 60 + "awful awful"]]
    expected = lightning_mil.load(run).predict_proba(bags)
    np.testing.assert_allclose(np.log([*map(exported.predict, bags)]), np.log(expected), atol=0.05)


def test_a_stock_trainer_gives_the_same_model(run, encoder):
    data = TableDataModule(judged(forum()), instance_label="verdict", encoder=encoder)
    task = ReinforcedMIL(description=DESCRIPTION, alert={"label": "1"})
    (trainer := plain_trainer(enable_checkpointing=True)).fit(task, data)
    assert (trainer.current_epoch, trainer.global_step, [*task.parameters()]) == (0, 0, [])
    task = ReinforcedMIL.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    table = task.predictions(trainer.predict(task, data))
    np.testing.assert_allclose(table["p_1"], pd.read_csv(run / "predictions.csv")["p_1"], atol=1e-3)


def test_two_ranks_give_the_same_model(run, arguments):
    knowledge = ["--data.instance_label=verdict", f"--model.description={DESCRIPTION}"]
    knowledge.append("--alert.label=1")
    devices = ["--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.strategy=ddp"]
    on_two_ranks(run_command, ["fit", *arguments, *knowledge, *devices, f"--out={Path.cwd()}/two"])
    tables = map(pd.read_csv, ("two/predictions.csv", run / "predictions.csv"))
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


@pytest.mark.usefixtures("without_reports")
def test_a_description_alone_ranks_and_is_marked_as_unchecked(arguments, cli):
    printed = cli("fit", *arguments, "--model.description", DESCRIPTION, "--out=run")
    assert "Unchecked" in printed.out
    assert "Unchecked" in Path("run/model/README.md").read_text()
    with pytest.warns(ModelWarning, match="Unchecked"):
        scores = lightning_mil.load("run").predict_proba(PEOPLE["text"])[:, 1]
    assert roc_auc_score(PEOPLE["truth"], scores) > 0.9


@pytest.mark.parametrize(
    ("verdicts", "model", "options", "message"),
    [
        (["no"] * 9, {"description": "awful"}, {}, "All 9 verdicts are no"),
        (["yes"] * 9, {}, {}, "All 9 verdicts are yes"),
        ([], {}, {}, "no text has a verdict"),
        (["yes", "perhaps"], {}, {}, "'perhaps' is neither"),
        (["yes", "no"], {"description": " "}, {}, "description is empty"),
        (["yes", "no"], {"members": 2}, {}, "model.members has no effect"),
        (["yes", "no"], {"alert": {"precision": 0.9}}, {}, "needs labels of bags"),
        (["yes", "no"], {}, {"folds": 3}, "data.folds has no effect"),
        (["yes", "no"], {}, {"label": "lable"}, "no column 'lable'"),
    ],
)
def test_what_cannot_work_is_refused(verdicts, model, options, message, encoder):
    table = forum(9).assign(verdict=pd.Series(verdicts, dtype=object))
    data = TableDataModule(table, instance_label="verdict", encoder=encoder, **options)
    with pytest.raises(InputError, match=message):
        lightning_mil.fit(data, "run", ReinforcedMIL(**model))
    assert not Path("run").exists()


def test_other_models_need_labels(encoder):
    data = TableDataModule(judged(forum(9)), instance_label="verdict", encoder=encoder)
    with pytest.raises(InputError, match="no column 'label'"):
        trained(FineTunedMIL(), data)


def test_too_few_labels_count_as_verdicts_on_people(encoder):
    table = judged(forum(), n=16)
    table["label"] = table["truth"].where(table.index.isin(range(32, 64)))
    data = TableDataModule(table, instance_label="verdict", encoder=encoder)
    provenance = trained(ReinforcedMIL(), data).model.provenance
    assert not provenance.has_labels
    assert len(provenance.trained_on.bags) == 2 + 4
    named = data.with_arguments(path=table.replace({"label": {0: "fine", 1: "rude"}}))
    with pytest.raises(InputError, match="write labels such as 'fine' as 1"):
        trained(ReinforcedMIL(), named)


def test_a_verdict_is_on_a_row_of_several_passages(encoder):
    table = judged(forum(60), n=160)
    padding = pd.Series(
        [" ".join(f"w{(row + n) % 60}" for n in range(9)) + " . " for row in table.index]
    )
    table["text"] = padding * 8 + (table["text"] + " ") * 3
    data = TableDataModule(table, instance_label="verdict", encoder=encoder)
    trainer, task = plain_trainer(), ReinforcedMIL()
    trainer.fit(task, data)
    assert task.model.schema.encoder.passages
    judged_texts = JudgedTexts.from_data(DataView(task.with_optional_labels(data)))
    assert len(judged_texts.pools["verdict"].judged) == 160
    truth = table.groupby("bag", sort=False)["truth"].first()
    assert (
        roc_auc_score(truth[20:], task.predictions(trainer.predict(task, data))["p_1"][20:]) > 0.9
    )


def partly_labelled(flip=False):
    """Witnesses hardly stand out. Half of the bags have labels, and the others verdicts."""
    table = points(200, size=10)
    table["f0"] -= 2 * table["witness"]
    for column in range(8, 60):
        table[f"f{column}"] = np.random.default_rng(column).normal(size=len(table))
    random = np.random.default_rng(0)
    said = random.permutation(table["witness"]) if flip else table["witness"]
    is_judged = (table["bag"] >= 100) & (random.random(len(table)) < 0.1 + 0.7 * said)
    labels = table["label"].map({0: "rude", 1: "calm"})  # the sought class comes first
    return table.assign(
        label=labels.where(table["bag"] < 100), verdict=np.where(is_judged, said, np.nan)
    )


@pytest.mark.usefixtures("short_epochs")
def test_held_out_labels_weigh_the_verdicts():
    def fitted(table, blend=("features", "calibration"), **options):
        task = ReinforcedMIL(bag_size=3, epochs=3, blend=blend and [*blend])
        model = trained(task, point_data(table, **options)).model
        new = points(200, size=10, seed=5)
        new["f0"] -= 2 * new["witness"]
        noise = pd.DataFrame(
            np.random.default_rng(1).normal(size=(len(new), 52)), columns=range(8, 60)
        )
        bags = point_data(new.join(noise.add_prefix("f"))).embed()
        return model, roc_auc_score(bags.targets, -model.read(bags).outputs[0].diff()[:, 0])

    alone = fitted(partly_labelled())[1]
    model, helped = fitted(partly_labelled(), instance_label="verdict")
    assert helped > alone + 0.05
    # With the default's witnesses, labels alone leave too little room for that margin.
    by_default = fitted(partly_labelled(), None, instance_label="verdict")[1]
    assert by_default > fitted(partly_labelled(), None)[1] + 0.02
    assert fitted(partly_labelled(flip=True), instance_label="verdict")[1] > alone - 0.07
    again = ReinforcedMIL(bag_size=3)
    again.build(model.schema)
    again.model.load_state_dict(model.state_dict())
    assert list(again.model.only.blend.parts) == list(model.only.blend.parts)


@pytest.mark.usefixtures("short_epochs")
def test_no_verdict_of_a_tested_person_is_learned_from():
    def state(table):
        data = point_data(table, instance_label="verdict", group="person")
        weights = trained(ReinforcedMIL(bag_size=3, epochs=1, members=2), data).model.state_dict()
        return weights, data.split.table()

    table = partly_labelled().assign(person=lambda rows: rows["bag"] % 100)
    before, splits = state(table)
    held_out = table["person"].astype(str).isin(splits.query("split != 'train'")["group"])
    after = state(table.assign(verdict=table["verdict"].mask(held_out, 1)))[0]
    assert all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.usefixtures("short_epochs", "without_reports")
def test_another_verdict_in_an_unlabelled_bag_is_another_run():
    def fit(table):
        lightning_mil.fit(
            point_data(table, instance_label="verdict"), "run", ReinforcedMIL(epochs=1)
        )

    fit(table := partly_labelled())
    with pytest.raises(InputError, match=r"another data\.verdicts"):
        fit(table.assign(verdict=table["verdict"].mask(table.index == 1999, 0)))


@pytest.mark.usefixtures("short_epochs")
def test_the_sought_class_is_the_one_with_the_highest_rate_of_yes():
    """The large class has the most verdicts of yes, but only one in each of some bags."""
    table = points(200, size=10).drop(columns="label")
    is_rare, place = table["bag"] % 10 == 0, table.groupby("bag").cumcount()
    is_sought = np.where(is_rare, place < 3, (place == 0) & (table["bag"] % 2 == 1))
    table["f0"] = np.random.default_rng(0).normal(size=len(table)) + 4 * is_sought
    table = table.assign(label=np.where(is_rare, "rare", "usual"), verdict=is_sought.astype(int))
    assert table.query("verdict == 1")["label"].mode()[0] == "usual"
    taught = []
    note = LambdaCallback(
        on_train_epoch_end=lambda _, t: taught.append(t.epoch_state.verdicts.label)
    )
    data = point_data(table, instance_label="verdict")
    model = trained(ReinforcedMIL(bag_size=3, epochs=1), data, callbacks=[note]).model.only
    assert taught == [model.target.labels.index("rare")]
    assert model.blend.parts["verdicts"].direction.argmax() == taught[0]
