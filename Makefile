# `make demo` and `make test` need only Python 3.11+, pip and make. Both build .conda/ first.
PYTHON ?= python3
BIN := $(CURDIR)/.conda/bin
export PROJ_DATA := $(CURDIR)/.conda/share/proj
CLIENT := $(firstword $(shell command -v micromamba; command -v mamba; command -v conda; true) .bootstrap/env/bin/micromamba)

.PHONY: env demo test lint docs export qgis test-qgis clean

env: .conda/.installed

# With no conda client at hand, py-rattler fetches micromamba from conda-forge.
.bootstrap/env/bin/micromamba:
	$(PYTHON) -m pip install --quiet --upgrade --target .bootstrap/python py-rattler
	PYTHONPATH=.bootstrap/python $(PYTHON) .ci/bootstrap.py .bootstrap/env

.conda/.created: environment.yml | $(filter .bootstrap/%,$(CLIENT))
	rm -rf .conda
	"$(CLIENT)" env create --yes --quiet --prefix "$(CURDIR)/.conda" --file environment.yml
	touch $@

.conda/.installed: .conda/.created pyproject.toml
	"$(BIN)/python" -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

demo: env
	rm -rf demo
	mkdir demo
	cd demo && PATH="$(BIN):$$PATH" sh ../examples/titan.sh

test: env
	PATH="$(BIN):$$PATH" pytest -n auto --maxprocesses 4 --dist loadfile

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports"
	"$(BIN)/mypy"

docs: env
	"$(BIN)/python" .ci/reference.py > docs/commands.md

export: env
	"$(BIN)/python" -m lidarseg.nets.export

qgis: env
	"$(BIN)/python" integrations/qgis/build_plugin.py dist/lidarseg_qgis.zip

.qgis/.created: | $(filter .bootstrap/%,$(CLIENT))
	"$(CLIENT)" create --yes --quiet --prefix "$(CURDIR)/.qgis" --override-channels --channel conda-forge "qgis=3.44"
	touch $@

test-qgis: env .qgis/.created
	QGIS_RUN='"$(CLIENT)" run --prefix "$(CURDIR)/.qgis"' "$(BIN)/pytest" integrations/qgis/tests

clean:
	rm -rf .qgis dist .conda .bootstrap demo
