"""Writes the manual's tables from ``results/``. Each follows a line ``<!-- table: NAME -->``."""

import json
import re
from pathlib import Path

import pandas as pd

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
TABLE = re.compile(r"<!-- table: (\w+) -->\n(?:\|.*\n)*")
# Ziabari et al. (2024): the mean of 10 seeds, and the best of them.
PAPERS_BEST = {
    "toxic5": "0.805; 0.954",
    "congress-party": "0.815; 0.907",
    "congress-gender": "0.739; 0.816",
    "congress-age": "0.384; 0.449",
}
PAPERS_ATTENTION = {"toxic5": 0.680, "toxic10": 0.931, "congress-party": 0.791}
PAPERS_ATTENTION |= {"congress-gender": 0.731, "congress-age": 0.374, "toxic5-roberta": 0.680}
PAPERS_ATTENTION |= {"mfq-care": 0.521, "mfq-fairness": 0.446, "mfq-loyalty": 0.532}
PAPERS_ATTENTION |= {"mfq-authority": 0.521, "mfq-purity": 0.525}
TITLES = {"toxic5": "Toxic-5", "toxic10": "Toxic-10", "toxic5-roberta": "Toxic-5, RoBERTa"}
TITLES |= {"casino-0": "CaSiNo gender", "casino-1": "The same, another sample"}
TITLES |= {
    "persona": "Japanese chat gender",
    "party": "Congress party",
    "gender": "Congress gender",
}


def title(name):
    return TITLES.get(name) or name.replace("-", " ").capitalize().replace("Mfq", "MFQ")


def csv(name):
    return pd.read_csv(RESULTS / f"{name}.csv")


def stored(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def summary(name):
    files = [RESULTS / f"{name}{part}-summary.csv" for part in ("-rl-paper", "")]
    table = pd.concat([pd.read_csv(file) for file in files if file.exists()])
    return table.drop_duplicates("method", keep="last").set_index("method")


def spread(mean, deviation, digits=3):
    return f"{mean:.{digits}f}" + f" ± {deviation:.{digits}f}" * bool(pd.notna(deviation))


def scores(table, *methods):
    return [
        spread(*table.loc[m, ["mean", "deviation"]]) if m in table.index else "" for m in methods
    ]


def gain(value, low, high):
    return f"{value:+.3f} ({low:.3f} to {high:.3f})"


def headline():
    yield "Task", "Runs", "`tfidf`", "`default`", "Gain", "The paper's mean; best seed"
    for name in (*PAPERS_BEST, "casino-0", "casino-1", "persona"):
        own = (table := summary(name)).loc["default"]
        gained = gain(*own[["gain", "gain_low", "gain_high"]])
        yield (
            title(name),
            own["runs"],
            *scores(table, "tfidf", "default"),
            gained,
            PAPERS_BEST.get(name, ""),
        )


def studies():
    yield (
        "Study",
        "Target",
        "Baseline",
        "Model",
        "Gain",
        "r or AUROC",
        *("Words", "Themes", "Words within people", "Coverage"),
    )
    for name in sorted(file.stem.removeprefix("study-") for file in RESULTS.glob("study-*.csv")):
        for row in csv(f"study-{name}").to_dict("records"):
            covered, within = row.get("coverage", float("nan")), row.get("within", float("nan"))
            yield (
                *(f"`{name}`", row["target"] + " (R²)" * (row["metric"] == "r2")),
                *(f"{row['baseline']:.3f} `{row['against']}`", f"{row['model']:.3f}"),
                gain(row["gain"], row["low"], row["high"]),
                f"{row['second']:.2f}",
                *(row["words"], row["themes"], f"{within:.0f}" * pd.notna(within)),
                f"{covered:.2f}" * pd.notna(covered),
            )


def false_findings():
    families = [
        f"{kind}_{level}" for kind in ("open", "planned") for level in ("between", "within")
    ]
    yield "Design", *(name.capitalize().replace("_", ", ") for name in families)
    for row in csv("false-findings").to_dict("records"):
        yield row["design"].capitalize(), *(f"{row[name]} of {row['studies']}" for name in families)


def estimates():
    yield "Estimate", "Predictions", "Coverage", "Width", "From the labelled alone", "Narrower by"
    for row in (
        csv("estimates").sort_values("estimand", ascending=False, kind="stable").itertuples()
    ):
        widths = (f"{row.width:.3f}", f"{row.labelled_width:.3f}")
        narrower = f"{1 - row.width / row.labelled_width:.0%}"
        yield row.estimand.capitalize(), row.model, f"{row.coverage:.1%}", *widths, narrower


def few_labels():
    yield "Corpus", "`tfidf`, 100 labels", "`default`", "`tfidf`, 400 labels", "`default`"
    for corpus, table in csv("few-labels").query("method != '1'").groupby("corpus", sort=False):
        yield title(corpus), *map(spread, table["macro_f1"], table["deviation"])


def fine_tuning():
    yield "Task", "Runs", "`tfidf`", "`default`", "`rl-finetune`"
    for name in ("toxic5", "congress-gender"):
        table = summary(f"{name}-finetune")
        yield title(name), table["runs"].max(), *scores(table, "tfidf", "default", "rl-finetune")


def seeds():
    yield "Encoder", "`rl` with", "Mean", "Median", "Worst of 10", "Under the median"
    for encoder, name, method, settings in (
        ("MiniLM", "-minilm", "rl", "Its defaults"),
        ("RoBERTa", "-roberta", "rl", "Its defaults"),
        ("RoBERTa", "-roberta", "rl-one-member", "One member"),
        ("RoBERTa", "-roberta-attention", "attention-5", "Attention"),
        ("RoBERTa", "-roberta-attention", "attention-1", "Attention, one member"),
        ("RoBERTa", "-roberta-attention", "attention-patient", "The same, `patience` 20"),
    ):
        own = csv(f"toxic5{name}").set_index("method").loc[method, "macro_f1"]
        figures = (own.median(), own.min(), own.median() - own.min())
        yield encoder, settings, spread(own.mean(), own.std()), *(f"{f:.3f}" for f in figures)


def papers_grid():
    methods = ("tfidf", "mean-mlp", "mil", "ensemble", "rl-paper", "full", "rl")
    yield "Task", "The paper's RL-MIL", *(f"`{method}`" for method in methods)
    for name in sorted(PAPERS_ATTENTION, key=lambda name: ("toxic" not in name, name)):
        yield (
            title(name),
            f"{PAPERS_ATTENTION[name]:.3f}",
            *scores(summary(f"paper-{name}"), *methods),
        )


def two_kinds():
    poolings = ("Additive", "Attention", "SetTransformer", "DSMIL")
    yield "`tfidf`", *poolings
    yield scores(summary("two-kinds"), "tfidf", *poolings)


def transfer():
    keys = ("test reviews", "sentences", "precision at coverage")
    yield "", "Test reviews", "Sentences", "Precision at 76.2% coverage"
    yield "The poster of Kotzias et al. (2014)", 88.47, 85.5, 92.6
    for name in ("imdb", "imdb-convnet"):
        ours, theirs = (stored(name)[part] for part in ("with similarity", "tfidf"))
        yield f"`{name}`", *(spread(100 * ours[k]["mean"], 100 * ours[k]["std"], 1) for k in keys)
        yield "`tfidf` on the same reviews", *(f"{100 * theirs[key]:.1f}" for key in keys)


def contexts():
    keys = ("spearman of score", "spearman of phrase_score", "spearman of overall", "unranked")
    yield (
        "Contexts of",
        "Spearman of `score`",
        "Of `phrase_score`",
        "Of overall sentiment",
        "Share without a rank",
        "Draws with any rank",
    )
    for name, own in stored("contexts").items():
        cells = (spread(*own[key].values(), 2) if key in own else "" for key in keys)
        yield name, *cells, f"{own['any ranked']['mean']:.1%}"


def intervals():
    table = csv("intervals")
    people = table["people"].map(lambda n: "10 to 20" if n < 40 else "40 to 150")
    columns = {f"One test, {size} people": (people == size) & ~table["pooled"] for size in people}
    columns["Pooled folds, 40 to 150 people"] = table["pooled"]
    yield "Metric", *columns

    def cell(own):
        widths = own.loc[own["world"] != "nearly perfect", "width"]
        return f"{own['covered'].min():.3f}; {widths.median():.2f} (up to {widths.max():.2f})"

    for metric, own in table.groupby("metric", sort=False):
        yield f"`{metric}`", *(cell(own[chosen[own.index]]) for chosen in columns.values())


def skim_scores():
    yield "Task", "`static`", "`skim`", "`default`", "Tokens that `skim` reads"
    names = {"toxic5": "Toxic-5, 10 seeds", "toxic5-folds": "Toxic-5, 5 folds"}
    names |= {label: f"Congress {label}, 5 folds" for label in ("party", "gender")}
    for name, task in names.items():
        table = summary(f"skim-{name}")
        yield (
            task,
            *scores(table, "static", "skim", "default"),
            f"{table.loc['skim', 'tokens_read']:.0%}",
        )


def skim_speed():
    usual, long = stored("skim-speed"), stored("skim-long-speed")
    yield "Command", "`default`", "`skim`", "Ratio"
    for name, own, key, ratio in (
        ("`fit` on Toxic-5", usual, "fit", usual["ratio"]["fit"]),
        ("`predict`, 500 bags of 50", usual, "predict", usual["ratio"]["predict"]),
        ("`predict`, 140 bags of 500", long, "predict", long["ratio"]),
    ):
        yield name, *(f"{own[m][key]:.0f} s" for m in ("default", "skim")), f"{ratio:.1f}"
    yield (
        "Macro-F1 on bags of 500",
        *(f"{stored('skim-long-bags')[m]:.3f}" for m in ("default", "skim")),
        "",
    )


def scale():
    yield "Command", "Texts", "Time", "Peak memory"
    for name, cost in stored("skim-scale").items():
        command, size = name.split()
        if size == "ratio":
            yield "", "10 times as many", *(f"{value:.1f} times" for value in cost.values())
        else:
            yield (
                f"`{command}`",
                f"{int(size):,}",
                f"{cost['seconds']:.0f} s",
                f"{cost['megabytes']:,.0f} MB",
            )


def backends():
    yield "Engine", "Texts a second", "Ratio", "Least cosine"
    for name, own in stored("speed-backends").items():
        yield (
            name,
            f"{own['texts a second']:.0f}",
            f"{own['ratio']:.1f}",
            f"{own['least cosine']:.4f}",
        )


def _alerts(name):
    keys = {
        "alert_precision": 3,
        "alert_recall": 3,
        "median_delay": 1,
        "latency_f1": 3,
        "erde_5": 3,
    }
    yield "Stop", "Precision", "Recall", "Median delay", "Latency-F1", "ERDE5", "Witnesses read"
    for method, own in csv(f"alerts-{name}").groupby("method", sort=False):
        shown = (spread(own[key].mean(), own[key].std(), digits) for key, digits in keys.items())
        yield (
            method.capitalize().replace("tfidf", "TF-IDF"),
            *shown,
            f"{own['witnesses_read'].mean():.1f}",
        )


def alerts_toxic5():
    return _alerts("toxic5")


def alerts_forum():
    return _alerts("forum")


def _long_streams():
    """Without the goals that the data cannot support."""
    names = {"forum": "Forum", "mixed": "Toxic, mixed sizes", "toxic5": "Toxic-5"}
    each = (csv(f"alerts-long-{part}").assign(corpus=name) for part, name in names.items())
    return pd.concat(each).dropna(subset="alert_recall").groupby(["corpus", "goal"], sort=False)


def alerts_long():
    yield "Corpus", "Asked for", "Precision", "Recall", "Harmless at 1x", "At 10x", "At 30x"
    shown = ["alert_precision", "alert_recall", *(f"harmless_{n}x" for n in (1, 10, 30))]
    for key, own in _long_streams():
        yield *key, *(spread(own[name].mean(), own[name].std()) for name in shown)


def alerts_late():
    yield "Corpus", "Asked for", "10 toxic texts", "5 toxic texts", "A positive test bag"
    for key, own in _long_streams():
        pairs = ((own[f"new_{turn}"], own[f"late_{turn}"]) for turn in ("10", "5", "bag"))
        yield *key, *(f"{new.mean():.2f} / {late.mean():.2f}" for new, late in pairs)


def alerts_speed():
    yield "Ten posts, in milliseconds", "100 people", "100,000 people", "Ratio"
    for own in csv("alerts-speed").itertuples():
        yield own.way, f"{own.few:.0f}", f"{own.many:.0f}", f"{own.many / own.few:.2f}"


def filled(page):
    def written(mark):
        header, *rows = (f"| {' | '.join(map(str, row))} |\n" for row in globals()[mark[1]]())
        rule = "|---" * (header.count("|") - 1) + "|\n"
        return "".join([f"<!-- table: {mark[1]} -->\n", header, rule, *rows])

    return TABLE.sub(written, page)


if __name__ == "__main__":
    for file in DOCS.glob("*.md"):
        file.write_text(filled(file.read_text()))
