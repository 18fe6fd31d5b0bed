"""Scores, as the terminal shows them."""

from collections.abc import Mapping

from lightning_mil.verdicts.summary import Summary


def print_metrics(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        print(f"{name:<27} {value:.4f}")


def print_scores(metrics: Mapping[str, float]) -> None:
    """Each target's test score, beside its baselines'."""
    for line in Summary(dict(metrics)).lines():
        print(line)
    for key in metrics:
        start, found, metric = key.rpartition("/majority_")
        if found and start.startswith("test") and metric in ("macro_f1", "r2"):
            scores = {name.removeprefix(f"{start}/"): value for name, value in metrics.items()}
            _print_target(start.removeprefix("test").removeprefix("/"), metric, scores)
    if "test/latency_f1" in metrics:
        print("Test alerts")
        for name in ("alert_precision", "alert_recall", "median_delay", "latency_f1"):
            if f"test/{name}" in metrics:
                print(f"  {name.removeprefix('alert_'):<17}{metrics[f'test/{name}']:.3f}")


def _print_target(name: str, metric: str, scores: Mapping[str, float]) -> None:
    print(f"Test {metric}{f' for {name}' * bool(name)} (95% interval)")
    keys = {
        "this model": metric,
        "language alone": f"language_{metric}",
        "controls alone": f"controls_{metric}",
        "gain on controls": "gain_over_controls",
        "for each person": f"group_{metric}",
        "tfidf": f"tfidf_{metric}",
        "majority" if metric == "macro_f1" else "mean": f"majority_{metric}",
    }
    for what, key in keys.items():
        if key in scores:
            low, high = scores[f"{key}_low"], scores[f"{key}_high"]
            print(f"  {what:<17}{scores[key]:.3f}  ({low:.3f} to {high:.3f})")
    if (key := f"chance_{metric}") in scores:
        print(f"  {'chance':<17}{scores[key]:.3f}")
