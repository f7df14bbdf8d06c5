#!/usr/bin/env python
"""Segments images. The same as `mp-polarmask predict`."""

import sys

from mp_polarmask.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
