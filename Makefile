# Each target sets up what it needs. System packages are installed only where they are missing.
# PYTHON overrides the interpreter that .python-version names, as on a Jetson: make test PYTHON=python3
PYTHON ?=
VENV ?= .venv
MYPY_OPTIONS ?= --num-workers auto
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --upgrade --disable-pip-version-check

FONTS := fonts-dejavu-core fonts-liberation2 fonts-urw-base35
# The tests drive Aravis's fake camera and SANE's test backend.
SCANNER_LIBRARIES := libaravis-0.8-0 libsane1
# They also step the clock, verify the systemd unit, drive a browser and listen to a broker.
TEST_TOOLS := libfaketime systemd chromium mosquitto

.PHONY: demo test lint format setup fonts test-packages

demo: fonts $(VENV)/.installed
	$(BIN)/sheetgate demo $(ARGS)

# The daemon's tests wait for real time, so four workers keep two cores busy, and idle OpenMP threads must not
# spin. Many tests start processes, so bytecode is cached.
test: setup
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 4 $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(MYPY_OPTIONS)
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

setup: fonts test-packages $(VENV)/.installed-dev

fonts:
	@.ci/need-packages $(FONTS)

# It waits for the fonts, since apt runs one installation at a time.
test-packages: fonts
	@.ci/need-packages $(SCANNER_LIBRARIES) $(TEST_TOOLS)

$(VENV)/pyvenv.cfg: .python-version
	python="$(or $(PYTHON),$$(.ci/find-python))" && "$$python" -m venv $(if $(wildcard $@),--clear) $(VENV)

$(VENV)/.installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(PIP) --editable .
	@touch $@

# These are 7 GB, mostly torch's CUDA libraries, which uv downloads and unpacks in parallel.
$(VENV)/.installed-dev: pyproject.toml $(VENV)/pyvenv.cfg
	$(PIP) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[train,dev]'
	@touch $@ $(VENV)/.installed
