"""Writes the manual's tables from ``results/``. Each follows a line ``<!-- table: NAME -->``."""

import json
import re
from pathlib import Path

import pandas as pd

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
TABLE = re.compile(r"<!-- table: (\w+) -->\n(?:\|.*\n)*")
# Toxic-5 in Ziabari et al. (2024): the mean of 10 seeds (Table 4), and the best one (Table 3).
PAPERS_SCORES = {
    "ensemble-Attention": (0.759, 0.796),
    "ensemble-Max": (0.806, 0.819),
    "ensemble-Mean": (0.804, 0.812),
    "ensemble-RepSet": (0.805, 0.810),
    "rl-paper-Attention": (0.680, 0.933),
    "rl-paper-Max": (0.653, 0.954),
    "rl-paper-Mean": (0.802, 0.861),
    "rl-paper-RepSet": (0.805, 0.919),
}
TITLES = {"toxic5": "Toxic-5", "congress": "Congress"}
TITLES |= {"mfq": "MFQ", "casino": "CaSiNo gender", "persona": "Japanese chat gender"}
TITLES |= {"forum": "Hateful forum users"}
TITLES |= {"2in100": "2 toxic among 100", "3in40": "3 toxic among 40"}
TITLES |= {"5in1000": "5 toxic among 1,000", "strategy": "2 of a strategy among 40"}
RARE = ("2in100", "3in40", "5in1000", "strategy")
# The same paper's best seeds, from its Tables 2 and 3.
PAPERS_BEST = {"toxic10": 0.994, "party": 0.907, "gender": 0.816, "age": 0.449}
HEADLINE = ("toxic5", "congress", "mfq", "casino", "persona", "forum")


def title(name, target=""):
    of_several = {"congress": f" {target}", "mfq": f" {target.lower()} (R²)"}
    return TITLES[name] + of_several.get(name, "")


def csv(name):
    return pd.read_csv(RESULTS / f"{name}.csv")


def stored(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def summary(name):
    return csv(f"{name}-summary").set_index("method")


def spread(mean, deviation, digits=3):
    return f"{mean:.{digits}f}" + f" ± {deviation:.{digits}f}" * bool(pd.notna(deviation))


def scores(table, *methods):
    return [
        spread(*table.loc[m, ["mean", "deviation"]]) if m in table.index else "" for m in methods
    ]


def gain(value, low, high):
    return f"{value:+.3f} ({low:.3f} to {high:.3f})"


def headline():
    yield "Task", "`tfidf`", "`fast`", "`default`", "Gain of `default`"
    for name in HEADLINE:
        whole = summary(name)
        for target, table in (
            whole.groupby("target", sort=False) if "target" in whole else [("", whole)]
        ):
            gained = gain(*table.loc["default", ["gain", "gain_low", "gain_high"]])
            task = title(name, target) + " †" * (name == "congress")
            yield task, *scores(table, "tfidf", "fast", "default"), gained


def parts():
    yield (
        *("Task", "`default`", "With no selection", "`linear`"),
        *("Its `witnesses` alone", "Its network alone", "That with no selection"),
    )
    methods = ["default", "no selection", "linear", "default: witnesses"]
    methods += ["default: network", "no selection: network"]
    for name in (*RARE, *HEADLINE):
        for target, rows in csv(f"parts-{name}").groupby("target", sort=False):
            table = rows.groupby("method")["ranking"].agg(mean="mean", deviation="std")
            task = title(name, target).removesuffix(" (R²)") + ", `static`" * (name == "congress")
            yield task, *scores(table, *methods)


def papers_other_rows():
    yield "Task", "`tfidf`", "Ours", "The paper's best seed"
    toxic10 = scores(summary("toxic10"), "tfidf", "default")
    yield "Toxic-10, `default`", *toxic10, PAPERS_BEST["toxic10"]
    for target, table in summary("congress-by-bag").groupby("target", sort=False):
        name = f"Congress {target}, `static`; **leaks people**"
        yield name, *scores(table, "tfidf", "static"), PAPERS_BEST[target]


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
    yield "Design", "Coverage", "Of the normal interval", "Width", "Times the normal one's"
    table = pd.concat([csv("estimates-simulated"), csv("estimates-congress")])
    table["ratio"] = table["width"] / table["normal_width"]
    formats = {"coverage": ".1%", "normal_coverage": ".1%", "width": ".3f", "ratio": ".2f"}
    for design, models in table.groupby("design", sort=False):
        cells = ([format(value, form) for value in models[name]] for name, form in formats.items())
        yield design, *map(" / ".join, cells)


def few_labels():
    yield "Task", "`tfidf`", "`default`", "AUROC or r of `tfidf`", "Of `default`"
    table = pd.concat(csv(f"few-labels-{name}").assign(corpus=name) for name in HEADLINE[1:])
    table["score"] = table["macro_f1"].fillna(table["r2"])
    table["ranking"] = table["auroc"].fillna(table["pearson_r"])
    for task, rows in table.groupby(["corpus", "target"], sort=False):
        own = [rows[rows["method"] == method] for method in ("tfidf", "default")]
        yield (
            title(*task) + ", `static`" * (task[0] == "congress"),
            *(spread(each["score"].mean(), each["score"].std()) for each in own),
            *(f"{each['ranking'].mean():.3f}" for each in own),
        )


def fine_tuning():
    yield "Task", "Metric", "`default`", "`rl-finetune`", "Worst difference", "Best"
    for name, task in (("toxic5", "Toxic-5"), ("congress-gender", "Congress gender")):
        runs = csv(f"{name}-finetune").pivot(index=["seed", "fold"], columns="method")
        for metric, shown in (("macro_f1", "Macro-F1"), ("auroc", "AUROC")):
            gains = runs[metric, "rl-finetune"] - runs[metric, "default"]
            means = (_mean_of(runs[metric], method) for method in ("default", "rl-finetune"))
            yield task, shown, *means, f"{gains.min():+.3f}", f"{gains.max():+.3f}"


def long_reviews():
    yield "", "`tfidf`", "Cut at 256 tokens", "Whole, in passages"
    table = csv("long-reviews").groupby("method")
    for name, metric in (("R²", "r2"), ("Pearson's r", "pearson_r")):
        own = table[metric].agg(["mean", "std"])
        yield name, *(spread(*own.loc[method]) for method in ("tfidf", "cut", "default"))


def like_the_paper():
    yield "Method", "Pooling", "Our mean", "The paper's", "Our best", "The paper's"
    table = summary("paper-toxic5")
    for name, (mean, best) in PAPERS_SCORES.items():
        method, _, pooling = name.rpartition("-")
        ours = f"{table.loc[name, 'best_validation']:.3f}"
        yield f"`{method}`", pooling, *scores(table, name), f"{mean:.3f}", ours, f"{best:.3f}"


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


def embedding():
    yield "", "Texts a second", "Ratio"
    rates = stored("speed-embedding")["texts a second"]
    for name, rate in rates.items():
        yield name, f"{rate:.0f}", f"{rate / rates['sentence-transformers']:.2f}"


def alerts_toxic5():
    keys = {
        "alert_precision": 3,
        "alert_recall": 3,
        "median_delay": 1,
        "latency_f1": 3,
        "erde_5": 3,
    }
    yield "Stop", "Precision", "Recall", "Median delay", "Latency-F1", "ERDE5", "Witnesses read"
    for method, own in csv("alerts-toxic5").groupby("method", sort=False):
        shown = (spread(own[key].mean(), own[key].std(), digits) for key, digits in keys.items())
        yield (
            method.capitalize().replace("tfidf", "TF-IDF"),
            *shown,
            f"{own['witnesses_read'].mean():.1f}",
        )


def _long_streams():
    """Without the goals that the data cannot support."""
    names = {"forum": "Forum", "mixed": "Toxic, mixed sizes", "toxic5": "Toxic-5"}
    each = (csv(f"alerts-long-{part}").assign(corpus=name) for part, name in names.items())
    return pd.concat(each).dropna(subset="alert_recall").groupby(["corpus", "goal"], sort=False)


def _months():
    names = {"forum": "Forum", "toxic": "Toxic"}
    return pd.concat(csv(f"months-{part}").assign(corpus=name) for part, name in names.items())


def months_auroc():
    yield "AUROC", "From 200", "First", *(f"Month {n}" for n in range(1, 7)), "All labels"
    for corpus, runs in _months().groupby("corpus"):
        best = runs.query("start == 'all labels'")["auroc"]
        for start, rows in runs.dropna(subset="month").groupby("start"):
            months = (each for _, each in rows.groupby("month")["auroc"])
            yield corpus, start, *(spread(each.mean(), each.std()) for each in (*months, best))


def months_checks():
    def count(marks):
        return f"{marks.sum()} of {len(marks)}"

    yield (
        *("Corpus", "From 200", "Promise holds", "Live interval holds", "Audits"),
        *("Shuffled model stopped", "New model stopped"),
    )
    for key, rows in _months().dropna(subset="month").groupby(["corpus", "start"]):
        promised = rows.dropna(subset="promised_low")
        live = rows.dropna(subset="live_precision_low")
        promised_ends = promised["promised_low"], promised["promised_high"]
        live_ends = live["live_precision_low"], live["live_precision_high"]
        yield (
            *key,
            count(promised["precision"].between(*promised_ends)),
            count(live["precision_in_service"].between(*live_ends)),
            f"{rows['n_audits'].sum() / rows['n_judged'].sum():.1%}",
            count(rows["stops_shuffled"].dropna()),
            count(rows.query("month > 0")["objections"].notna()),
        )


def long_posts():
    yield "Each post is", "Alerted, of people with 2", "With 15"
    names = {
        "alone": "A toxic comment",
        "in a long post": "That comment, inside 400 harmless words",
        "the long post without it": "Those words alone",
    }
    for key, name in names.items():
        shares = (csv("long-posts")[f"{key}, {n_posts}"] for n_posts in (2, 15))
        yield name, *(spread(each.mean(), each.std()) for each in shares)


def alerts_long():
    yield (
        *("Corpus", "Asked for", "Precision", "Recall", "Harmless at 1x", "At 30x"),
        "5 toxic texts, new / late",
    )
    shown = ["alert_precision", "alert_recall", "harmless_1x", "harmless_30x"]
    for key, folds in _long_streams():
        caught = f"{folds['caught_new'].mean():.2f} / {folds['caught_late'].mean():.2f}"
        yield *key, *(spread(folds[name].mean(), folds[name].std()) for name in shown), caught


def alerts_speed():
    yield "Ten posts, in milliseconds", "100 people", "100,000 people", "Ratio"
    for own in csv("alerts-speed").itertuples():
        yield own.way, f"{own.few:.0f}", f"{own.many:.0f}", f"{own.many / own.few:.2f}"


def _mean_of(runs, column):
    return spread(runs[column].mean(), runs[column].std())


def verdicts_200():
    yield "200 verdicts", "Toxic-5, AUROC", "Macro-F1", "Forum, AUROC", "Macro-F1"
    for method, own in (
        csv("verdicts-curves").query("read in (0, 200)").groupby("method", sort=False)
    ):
        sets = [runs for _, runs in own.groupby("set", sort=False)]
        cells = [(runs, name) for runs in sets for name in ("auroc", "macro_f1")]
        name = method[0].upper() + method[1:]
        yield name, *(_mean_of(*cell) if cell[0][cell[1]].notna().all() else "" for cell in cells)


def verdicts_and_labels():
    yield "Data", "Learned from", "AUROC", "Macro-F1", "Average precision of the evidence"
    names = {"labelled people": "200 labelled people", "verdicts": "200 verdicts", "both": "Both"}
    names["every text"] = "A verdict on every text"
    table = pd.concat([csv("verdicts-labelled").query("people == 200"), csv("verdicts-mixed")])
    for data, own in table.groupby("set", sort=False):
        for method, name in names.items():
            runs = own[own["method"] == method]
            yield data, name, *(_mean_of(runs, key) for key in ("auroc", "macro_f1", "evidence"))


def verdicts_codes():
    table = csv("verdicts-codes")
    yield "Nine codes, 400 judged texts", "Mean AUROC on texts", "Mean average precision"
    names = {"one review": "One review", "a review for each code": "Nine reviews of 45 texts"}
    for method, name in (names | {"every text": "A verdict on all 3,500 texts"}).items():
        runs = table[table["method"] == method].groupby("seed")[["auroc", "precision"]].mean()
        yield name, _mean_of(runs, "auroc"), _mean_of(runs, "precision")


def verdicts_coverage():
    table = csv("verdicts-coverage").eval("width = high - low")
    table["covers"] = table["true"].between(table["low"], table["high"])
    figures = [(rows, n) for rows in ("texts", "people") for n in ("share", "precision", "recall")]
    yield (
        *("Coverage", *(f"{name.capitalize()}, {rows}" for rows, name in figures)),
        *("Width of the texts' share", "Against a plain sample"),
    )
    for scenario, reviews in table.groupby("scenario", sort=False):
        means = reviews.groupby(["rows", "figure"])[["covers", "width", "plain_width"]].mean()
        _, width, plain_width = means.loc["texts", "share"]
        shares = (f"{means['covers'][key]:.0%}" if key in means.index else "" for key in figures)
        yield scenario, *shares, f"{width:.3f}", f"{width / plain_width:.2f}"


def coded_study():
    yield "Intervals", "Count", "Coverage", "Of the uncorrected", "Width, times the uncorrected"
    for name, row in stored("coded_study").items():
        if "~" not in name:
            shares = (f"{row[key]:.1%}" for key in ("coverage", "uncorrected coverage"))
            yield name, f"{row['intervals']:,}", *shares, f"{row['width over the uncorrected']:.1f}"


def judge_beside():
    table = csv("judge-beside")
    names = {"none": "No judge", "google/flan-t5-base": "flan-t5-base", "chance": "A random judge"}
    yield "Data", "Judge", "No person", "40 verdicts", "100", "200"
    for (name, judge), runs in table.query("order == 'added'").groupby(
        ["set", "judge"], sort=False
    ):
        auroc = runs.groupby("verdicts")["auroc"]
        yield name, names[judge], *map(spread, auroc.mean(), auroc.std())


def judge_cost():
    yield "Data", "People", "AUROC", "Prompting all", "CPU hours", "Prompting all", "Ratio"
    for row in csv("judge-cost").itertuples():
        prompted = max(row.prompted_max_auroc, row.prompted_mean_auroc, row.prompted_sum_auroc)
        ours = (row.seconds_to_learn + 1000 * row.milliseconds_a_text) / 3600
        theirs = 1000 * row.prompted_milliseconds_a_text / 3600
        hours = f"{ours:.1f}", f"{theirs:.0f}", f"{theirs / ours:.0f}"
        yield row.set, row.people, f"{row.auroc:.3f}", f"{prompted:.3f}", *hours


def judge_strategies():
    table = csv("judge-strategies")
    means = table.groupby(["seed", "method"], sort=False, as_index=False)["auroc"].mean()
    yield "Strategy", "Description alone", "Judge", "Person", "Both"
    for code, runs in (*table.groupby("code", sort=False), ("Mean", means)):
        auroc = runs.groupby("method", sort=False)["auroc"]
        yield code, *map(spread, auroc.mean(), auroc.std())


def reviewers():
    yield "Judged texts", "Learned from", "AUROC on people", "On texts", "Average precision"
    for (is_all, source), runs in csv("reviewers").groupby(["all", "from"]):
        scores = (_mean_of(runs, key) for key in ("people", "auroc", "average_precision"))
        yield "All" if is_all else runs["texts"].iloc[0], source.capitalize(), *scores


def review_speed():
    found = stored("review-speed")
    yield "Verdicts", "Median", "95th percentile", "Slowest"
    yield found["verdicts"], *(f"{each:.0f} ms" for each in found["milliseconds"].values())


def naming_groups():
    yield (
        *("Data", "Neutral terms", "AUROC", "Flagged with an ordinary word"),
        *("Points more with a listed group", "With an unlisted one", "Most points more alerted"),
    )
    for (name, has_terms), rows in csv("groups").groupby(["set", "neutral_terms"], sort=False):
        runs = rows.drop_duplicates("seed")
        shares = 100 * rows.groupby(["kind", "word"])[["flagged", "alerted"]].mean()
        more = (shares - (ordinary := shares.loc["ordinary"].mean())).round().astype(int)
        flagged = (more.loc[kind, "flagged"] for kind in ("listed", "unlisted"))
        yield (
            *(TITLES[name], "Yes" if has_terms else "No", _mean_of(runs, "auroc")),
            f"{ordinary['flagged']:.0f}%",
            *(", ".join(f"{word} {n}" for word, n in points.items()) for points in flagged),
            more["alerted"].drop("ordinary").max(),
        )


def filled(page):
    def written(mark):
        header, *rows = (f"| {' | '.join(map(str, row))} |\n" for row in globals()[mark[1]]())
        rule = "|---" * (header.count("|") - 1) + "|\n"
        return "".join([f"<!-- table: {mark[1]} -->\n", header, rule, *rows])

    return TABLE.sub(written, page)


if __name__ == "__main__":
    for file in DOCS.glob("*.md"):
        file.write_text(filled(file.read_text()))
