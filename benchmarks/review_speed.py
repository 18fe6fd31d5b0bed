"""How soon a reviewer gets the next text, with 100,000 texts and four reviewers at once.

The server is a process of its own, with SQLite, and retrains without a pause. Each reviewer takes
half a second for a text, which is as fast as the page allows, and makes the page's requests.
The features are those of Toxic-5, each used twice with a little noise.
"""

import multiprocessing
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx2
import numpy as np
import pandas as pd
import torch
from common import options, record, toxic

import lightning_mil
from lightning_mil.cli.parsing import parse
from lightning_mil.data import TableDataModule
from lightning_mil.data.view import DataView
from lightning_mil.serve.server import run

TEXTS, TEXTS_EACH = 100_000, 50
REVIEWERS, VERDICTS_EACH, SECONDS_TO_READ = ("Ann", "Bo", "Cy", "Di"), 100, 0.5
PORT = 8737
