PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv

.PHONY: demo test lint pytest constraints

demo: .venv/installed
	$(BIN)/clprompts run frozen --head qda --set normalize=true
	$(BIN)/clprompts run coda-lora

test: .venv/installed
	$(MAKE) --jobs 2 lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup

# Pin the latest release of every dependency.
constraints: $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --upgrade --quiet \
		--no-header --no-annotate --output-file constraints.txt

# uv finds or downloads the Python that .python-version names.
.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --clear .venv
	$(UV) pip install --python .venv --compile-bytecode --constraints constraints.txt \
		--editable ".[dev,grounding,onnx,slurm]"
	touch $@

# Any Python 3 can install uv. It starts outside the checkout, where .python-version would make
# pyenv fail if 3.14 is missing.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --constraint constraints.txt uv
