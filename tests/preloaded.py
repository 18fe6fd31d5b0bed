"""The slow start of every command, which the fork server of ``processes`` does once."""

import gc

import pytest  # noqa: F401  A child imports the test module whose function it runs.
import transformers.models.auto.modeling_auto
import transformers.models.auto.tokenization_auto
import transformers.models.bert.modeling_bert  # noqa: F401

import lightning_mil.cli.training
import lightning_mil.cli.using
import lightning_mil.runs.tune  # noqa: F401
from lightning_mil.cli.parsing import parse

parse("fit", ["--data.path=t.csv", "--model.epochs=1", "--out=run"])
gc.freeze()
gc.set_threshold(20_000)
