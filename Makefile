# Resolved outside the checkout, where .python-version does not redirect a pyenv shim.
PYTHON ?= "$(shell cd .. && python3 -c 'import sys; print(sys.executable)')"
RUN := .bootstrap/python

.PHONY: demo test gpu-check lint setup

demo: setup
	$(RUN) examples/first_picture.py

test: setup
	$(RUN) -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

gpu-check: setup
	$(RUN) tools/gpu_check.py

lint: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

setup:
	@$(PYTHON) tools/bootstrap.py
