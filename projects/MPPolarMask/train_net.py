#!/usr/bin/env python
"""Trains or evaluates a model. The same as `mp-polarmask train`."""

import sys

from mp_polarmask.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
