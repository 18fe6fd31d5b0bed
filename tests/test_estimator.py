import numpy as np
from sklearn.model_selection import GroupKFold, cross_val_score

from lightning_mil import MILClassifier
from tests.corpora import posts


def test_cross_validation_with_groups(encoder):
    people = posts(60, classes=("owl", "cat", "dog")).groupby("bag", sort=False)
    bags, labels = people["text"].agg(list).tolist(), people["label"].first().tolist()
    groups = np.arange(60) // 2
    estimator = MILClassifier(bag_size=3, encoder=encoder, epochs=3)
    options = {"groups": groups, "cv": GroupKFold(2), "params": {"groups": groups}}
    assert cross_val_score(estimator, bags, labels, scoring="f1_macro", **options).min() > 0.9

    numbers = [{"owl": 10, "cat": 2, "dog": -1}[label] for label in labels]
    estimator.fit(bags, numbers)
    assert estimator.classes_.tolist() == [-1, 2, 10]
    assert estimator.predict(bags[:3]).tolist() == [10, 2, -1]
    assert estimator.predict_proba(bags[:3]).argmax(1).tolist() == [2, 1, 0]
