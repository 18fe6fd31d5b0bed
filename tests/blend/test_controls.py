from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lightning_mil.blend.controls import fit_controls
from lightning_mil.targets import Target
from tests.corpora import random_bags


@pytest.mark.parametrize("seed", range(12))
def test_language_that_only_repeats_a_covariate_is_not_overrated(seed):
    random, n = np.random.default_rng(seed), 240
    is_older = random.integers(2, size=n)
    ages, language = (30 + 20 * is_older + random.normal(0, noise, n) for noise in (2.6, 1.1))
    sites = {"site": pd.Categorical.from_codes(is_older, ["a", "b"])}
    bags = replace(random_bags([1] * n, n_classes=0), targets=ages, covariates=sites)
    controls, _ = fit_controls(Target.from_stored([]), bags, bags, language[:, None])
    weight = np.linalg.lstsq(np.c_[language, is_older, np.ones(n)], ages)[0][0]
    assert controls.joint.language_weight < max(weight, 0) + 0.05
