"""Each page's commands and code run, on small data. ``test_slurm`` submits the job scripts."""

import json
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from sklearn.metrics import f1_score

import lightning_mil
from lightning_mil import data
from tests.corpora import comments, people, points, posts, reviews, streams
from tests.processes import COMMAND, on_two_ranks, run_command
from tests.verdicts.worlds import forum

ROOT = Path(__file__).parents[1]


def text_of(page):
    return (ROOT / f"docs/{page}.md").read_text().replace("\\\n", "")


def write_files_of(page):
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w*\n(.*?)```", text_of(page), re.DOTALL):
        Path(name).write_text(content)


def code_of(page):
    return re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)


def commands_of(page, arguments=()):
    text = text_of(page)
    lines = re.findall(r"^(?:lightning-mil|torchrun) .*", text, re.MULTILINE)
    return [shlex.split(line.replace("FIT-ARGUMENTS", shlex.join(arguments))) for line in lines]


def write_study():
    for name, seed in (("posts", 0), ("new", 1), ("second-sample", 2)):
        table = people(40, seed=seed).rename(columns={"pet": "party"})
        ids = {column: name + table[column] for column in ("bag", "person")}
        table.assign(**ids).to_csv(f"{name}.csv", index=False)
    table = pd.read_csv("posts.csv").assign(
        gender=lambda t: t["site"], weight=lambda t: t["age"] / 40
    )
    table.drop_duplicates("bag").drop(columns="text").to_csv("people.csv")
    table = table.assign(dialogue=table.index // 14, party=table["party"].where(table.index < 182))
    table.to_csv("survey.csv", index=False)
    write_files_of("studies")


def write_streams():
    for name, seed in (("posts", 0), ("new", 1)):
        table = posts(40, size=12, seed=seed).replace({"dog": "toxic"})
        table.assign(posted_at=table.index).to_csv(f"{name}.csv", index=False)


def write_months():
    files = {"posts": (120, 0), "january": (10, 1), "february": (10, 2), "march": (10, 3)}
    for name, (n_bags, seed) in files.items():
        table = streams(n_bags, seed=seed).replace({"rude": "toxic"})
        own = {"posted_at": table.pop("at") + 10 * seed, "post_id": table.index + 1000 * seed}
        own["bag"] = "earlier-" * (name == "posts") + table["bag"]
        table.assign(**own).to_csv(f"{name}.csv", index=False)
    Path("verdicts.csv").write_text("bag,verdict\nu1,confirmed\nu3,dismissed\n")


def write_reviews():
    for number, row in enumerate(reviews(80).itertuples()):
        folder = Path("aclImdb", row.split, ["neg", "pos"][row.label])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}_{row.rating}.txt").write_text(row.text)
        urls = "\n".join(f"tt{review // 8}" for review in range(80))
        (folder.parent / f"urls_{folder.name}.txt").write_text(urls)
    table = pd.DataFrame({"text": ["was awful", "was great"], "label": ["negative", "positive"]})
    table.to_csv("labelled.csv", index=False)
    table[["text"]].to_csv("sentences.csv", index=False)


FILES = {
    "alerts": write_months,
    "data": lambda: shutil.copy(ROOT / "examples/messages.csv", "."),
    "large-corpora": write_streams,
    "papers": write_reviews,
    "studies": write_study,
    "tuning": lambda: comments(2500).to_csv("train.csv", index=False),
}
LESS_WORK = {
    "fit": [],
    "analyze": ["--folds=2"],
    "compare": ["--folds=2", "--seeds=1"],
    "tune": ["--trials=1", "--trainer.max_epochs=2"],
}


def test_no_page_with_commands_is_left_out():
    files = (file.relative_to(ROOT / "docs") for file in ROOT.glob("docs/**/*.md"))
    pages = {page for file in files if commands_of(page := file.with_suffix("").as_posix())}
    assert pages == {*FILES, "clusters", "verdicts", "tutorials/moderation", "tutorials/study"}


@pytest.mark.usefixtures("without_reports")
@pytest.mark.parametrize("page", FILES)
def test_the_commands_of_a_page(page, encoder, posts_arguments, cli, monkeypatch):
    monkeypatch.setattr("lightning_mil.serve.server.run", lambda app, address: None)
    FILES[page]()
    for _, command, *arguments in commands_of(page, posts_arguments):
        made = Path(arguments[-1])
        if arguments[-2] == "--out":
            shutil.rmtree(made, ignore_errors=True)  # a page may use one name twice
        if command in LESS_WORK:
            arguments += [f"--data.encoder={encoder}", "--data.max_length=32"]
            arguments += [
                "--model.epochs=2",
                "--trainer.limit_train_batches=8",
                *LESS_WORK[command],
            ]
        cli(command, *arguments)
        assert made.exists() or made.name == "--dry_run"
    if page == "studies":
        assert "test/mood/gain_over_controls" in Path("scores.json").read_text()


def fill_in(file, word):
    table = pd.read_csv(file)
    table.assign(verdict=table["text"].str.contains(word)).to_csv(file, index=False)


@pytest.mark.usefixtures("without_reports")
def test_the_commands_of_the_page_on_verdicts(encoder, real_encoder, cli):
    for name, seed in (("posts", 0), ("new", 1)):
        table = forum(30, seed=seed).rename(columns={"bag": "user"})
        table.assign(label=table["truth"]).drop(columns=["label"] * (not seed)).to_csv(
            f"{name}.csv"
        )
    data = ["--data.path=posts.csv", "--data.bag=user", f"--data.encoder={encoder}"]
    commands = commands_of("verdicts", [*data, "--model.description=awful"])
    for _, command, *arguments in commands[1:]:  # tests/serve drives the first, review
        if is_judged := "--judge" in arguments:  # a smaller model, on fewer texts
            arguments = [{"400": "12"}.get(a, a.replace("t5-base", "t5-small")) for a in arguments]
        printed = cli(command, *arguments).out
        assert Path(arguments[-1]).exists()
        assert "model-labelled" in printed or "by-model.csv" not in arguments
        if command == "suggest" and not is_judged:
            fill_in(arguments[-1], "awful")


SIGNS = {"spam": "sale|earn|Click|miracle", "rude": "fool|Nobody|silly"}
SIGNS["verdict"] = SIGNS["spam"]


@pytest.fixture
def moderator(monkeypatch, real_encoder):
    """Works on the page of each command that serves one, in a folder with the examples."""
    shutil.copytree(ROOT / "examples", "examples")

    def judge_texts(client):
        for n in range(100):
            while (asked := client.post("/page/question").json())["is_learning"] and not n % 20:
                time.sleep(0.1)
            question = asked["question"]
            said = " ".join(each["text"] for each in question["texts"])
            answers = {c: "yes" if re.search(SIGNS[c], said) else "no" for c in question["codes"]}
            body = {name: question[name] for name in ("bag", "text_id")} | {"was_asked": True}
            client.post("/page/answers", json=body | {"answers": answers}).raise_for_status()

    def judge_alerts(client):
        for row in client.get("/queue").json()["people"]:
            verdict = "confirmed" if re.search(SIGNS[row["harm"]], row["evidence"]) else "dismissed"
            given = {"bag": row["bag"], "harm": row["harm"], "verdict": verdict}
            assert not client.post("/verdicts", json={"verdicts": [given]}).json()["refused"]

    def work(app, address):
        with TestClient(app, "http://127.0.0.1", headers={"X-Reviewer": "Ann"}) as client:
            (judge_alerts if client.get("/queue").is_success else judge_texts)(client)

    monkeypatch.setattr("lightning_mil.serve.server.run", work)


def harmful_people(file, code):
    table = pd.read_csv(f"examples/{file}.csv")
    return table["text"].str.contains(SIGNS[code]).groupby(table["bag"]).any()


@pytest.mark.usefixtures("moderator", "short_addresses", "short_epochs", "without_reports")
def test_the_readmes_examples(cli):
    readme = (ROOT / "README.md").read_text()
    reviewing, fitting = re.findall(r"^(?:\$ )?lightning-mil (.*)", readme, re.MULTILINE)
    assert "of 150 people are flagged" in cli(*shlex.split(reviewing)).out
    flags = pd.read_csv("runs/spam/predictions.csv").set_index("bag")["prediction"]
    assert f1_score(harmful_people("forum", "spam")[flags.index], flags) > 0.9
    assert "tfidf" in cli(*shlex.split(fitting), "--data.n_bags=24", "--model.epochs=2").out


@pytest.mark.usefixtures("moderator")
def test_the_tutorial_on_moderation(cli):
    write_files_of("tutorials/moderation")
    for _, *arguments in commands_of("tutorials/moderation"):
        cli(*arguments)
    assert "people are flagged" in Path("runs/april/report.html").read_text()
    queue = pd.read_csv("alerts.csv")
    assert "confirmed" in set(queue["status"])
    for harm, rows in queue.groupby("harm"):
        assert f1_score(harmful_people("new-forum", harm)[rows["bag"]], rows["alert"]) > 0.8


@pytest.mark.usefixtures("real_encoder")
def test_the_tutorial_on_a_study(cli):
    write_files_of("tutorials/study")
    exec(*code_of("tutorials/study"))
    table = pd.read_csv("paragraphs.csv").dropna(subset="text")[::4]  # a quarter, for time
    table.to_csv("paragraphs.csv", index=False)
    signs = {"energy": "energy|oil|climate", "jobs": "job|wage|unemploy"}
    for _, command, *arguments in commands_of("tutorials/study"):
        cli(command, *arguments)
        if command == "suggest":
            sheet = pd.read_csv(arguments[-1]).assign(reviewer="Ann")
            sheet = sheet.assign(
                **{code: sheet["text"].str.contains(signs[code]) for code in signs}
            )
            sheet.to_csv(arguments[-1], index=False)
            sheet[:30].assign(reviewer="Bo").to_csv("round-1-second.csv", index=False)
    assert pd.read_csv("study/agreement.csv")["n_texts"].tolist() == [30, 30]
    assert len(pd.read_csv("study/estimates.csv")) == 4
    for code in pd.read_csv("study/codes.csv").itertuples():
        true = table["text"].str.contains(signs[code.code]).groupby(table["bag"]).mean().mean()
        assert code.low < true < code.high


@pytest.mark.usefixtures("real_encoder", "short_epochs")
def test_the_tutorial_on_research():
    shutil.copytree(ROOT / "examples", "examples")
    exec("\n".join(code_of("tutorials/research")).replace("folds=3", "folds=2"), names := {})
    assert names["model"].model.status == "finished"
    scores = names["summary"].set_index("method")["mean"]
    assert scores["learned"] > 0.7
    assert scores["outlying"] != scores["learned"]


def test_the_commands_for_several_devices():
    points(160).query("label == 0 or bag < 140").to_parquet("t.parquet")
    table = ["--data.path=t.parquet", "--data.features=f*", "--model.bag_size=3"]
    small = ["--config=cluster/ddp", *table, "--model.epochs=6", "--trainer.accelerator=cpu"]
    by_lightning = commands_of("clusters", [*small, "--model.members=2"])[0]
    by_torchrun = commands_of("clusters", [*small, "--trainer.limit_train_batches=1"])[1]
    for command in (by_torchrun, by_lightning):
        program, *arguments = ("2" if word == "4" else word for word in command)
        shutil.rmtree("RUN", ignore_errors=True)
        command = [Path(COMMAND).parent / program, *arguments]
        assert subprocess.check_output(command, text=True, timeout=400).count("macro_f1") == 1
    test = ["test", "--run=RUN", small[-1], "--trainer.devices=2", "--output=two.json"]
    on_two_ranks(run_command, test)
    one, both = (json.loads(Path(name).read_text()) for name in ("RUN/metrics.json", "two.json"))
    assert Path("RUN/splits.csv").read_text().count("test") == 15
    assert both == pytest.approx({name: one[name] for name in both}, abs=1e-6)
    assert one["test/macro_f1"] > 0.8


@pytest.mark.usefixtures("short_epochs")
def test_the_code_of_the_api(real_encoder):
    frame = posts(30, size=3).set_axis(["user", "post", "party", "witness", "site"], axis=1)
    each = frame.groupby("user").agg({"post": list, "party": "first"})
    names = {"frame": frame, "new_frame": frame[:7].drop(columns="party")}
    names |= {"bags": each["post"].tolist(), "labels": each["party"], "people": [*each.index]}
    table = data.TableDataModule(frame, bag="user", text="post", label="party")
    lightning_mil.fit(table, "runs/party")
    second = posts(12, size=3, seed=1).set_axis(frame.columns, axis=1)
    second.assign(user="new " + second["user"]).to_csv("second-sample.csv", index=False)
    for block in code_of("api"):
        exec(block.replace("KFold(5)", "KFold(2)"), names)
    assert names["predictor"].labels == ["cat", "dog"]


@pytest.mark.usefixtures("without_reports", "short_epochs")
def test_the_examples_of_ones_own_classes(points_arguments, cli, tmp_path, monkeypatch):
    page = (ROOT / "docs/extending.md").read_text()
    Path("my_module.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    *using, allowing = (
        flag.replace(" ", "=") for flag in re.findall(r"`(--\S+ my_module\S*)`", page)
    )
    assert len(using) == 3
    cli("fit", *points_arguments, *using, "--model.bag_size=3", "--model.epochs=2", "--out=run")
    cli("predict", "--run=run", allowing, "--output=p.csv")
    pd.testing.assert_frame_equal(*map(pd.read_csv, ("p.csv", "run/predictions.csv")), atol=1e-5)


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *sorted(ROOT.glob("[bd]*/**/*.md"))], ids=lambda p: p.stem
)
def test_the_links_of_a_page(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
