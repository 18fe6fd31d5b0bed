"""Every shipped recipe, through the real entry point."""

import json

import pandas as pd
import pytest

from lightning_mil.recipes.parser import RecipeParser
from lightning_mil.store.yamls import CONF
from tests import corpora

NOT_RECIPES = {"search", "parts"}
RECIPES = sorted(
    file.relative_to(CONF).as_posix()
    for file in CONF.rglob("*.yaml")
    if file.parent.name not in NOT_RECIPES and file.stem not in ("demo", "ddp")
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    corpora.comments(3000).to_parquet(folder / "Toxic.parquet")
    corpora.reviews(40).to_parquet(folder / "IMDb.parquet")
    corpora.participants().to_parquet(folder / "MFQ.parquet")
    corpora.posts(30).to_parquet(folder / "Table.parquet")
    corpora.write_congress(folder / "Congress")
    return folder


@pytest.mark.usefixtures("without_reports")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_tests_and_predicts(recipe, sources, encoder, cli, tmp_path):
    config = ["--config", str(CONF / recipe)]
    kind = RecipeParser(config).config.data.class_path.rpartition(".")[2].removesuffix("DataModule")
    data = ["--data.path", next(sources.glob(f"{kind}*")), "--data.cache_dir", sources / "cache"]
    data += [] if "convnet" in recipe else ["--data.encoder", encoder, "--data.max_length=16"]
    data += ["--data.ages", sources / "Congress/ages.csv"] if kind == "Congress" else []
    run = tmp_path / "run"
    cli(
        "fit",
        *config,
        *data,
        "--trainer.max_epochs=1",
        "--trainer.limit_train_batches=3",
        "--out",
        run,
    )

    cli("test", "--run", run, "--output", tmp_path / "test.json")
    fitted, tested = (
        json.loads(f.read_text()) for f in (run / "metrics.json", tmp_path / "test.json")
    )
    losses = [
        key for key in fitted if key.startswith("test") and key.endswith(("log_loss", "/rmse"))
    ]
    assert losses
    assert [tested[key] for key in losses] == pytest.approx(
        [fitted[key] for key in losses], abs=1e-5
    )

    pd.DataFrame({"bag": [*"aab"], "text": ["w1", "w2", "w3"]}).to_csv(tmp_path / "new.csv")
    cli(
        "predict", "--run", run, "--data.path", tmp_path / "new.csv", "--output", tmp_path / "p.csv"
    )
    predicted = pd.read_csv(tmp_path / "p.csv")
    assert predicted["n_texts"].tolist() == [2, 1]
    n_of_classes = sum(key.endswith("log_loss") for key in losses)
    assert predicted.filter(like="p_").sum(axis=1).tolist() == pytest.approx([n_of_classes] * 2)


@pytest.mark.usefixtures("short_addresses")
def test_the_demo_with_the_real_encoder(real_encoder, cli, tmp_path):
    printed = cli("demo", "--data.n_bags=40", "--out", tmp_path).out
    assert "random selection" in printed
    assert "\n  * +" in printed, "no modern sentence was selected and scored as modern"
    assert (tmp_path / "report.html").exists()
