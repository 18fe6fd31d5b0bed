"""Print each lower bound of setup.cfg as an exact version, for pip's --constraint."""

import configparser
import re

(setup := configparser.ConfigParser()).read("setup.cfg")
extras = setup["options.extras_require"]
ranges = "\n".join([setup["options"]["install_requires"], extras["export"], extras["postgres"]])
# An extra may raise a bound, and comes later.
bounds = dict(re.findall(r"^([\w-]+)(?:\[\w+\])?>=([\d.]+)", ranges, re.MULTILINE))
for name, version in bounds.items():
    print(f"{name}=={version}")
