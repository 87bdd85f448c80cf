PYTHON ?= python3
PEER_PYTHON ?= 3.13
BIN := .venv/bin
# With PYTHONDONTWRITEBYTECODE set, each process would recompile the bytecode of every library that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint kafka bench soak

demo: .venv/.base
	@$(BIN)/streamkm demo

# Many tests block on a broker or a timer, so three workers are needed to saturate two cores.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kafka: .venv/.base
	$(BIN)/python tests/broker/broker.py

# A forced OpenBLAS core type would slow down the libraries that the benchmarks compare against.
bench: .venv/.bench .venv/peer
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(if $(DATA),--data $(DATA)) $(ARGS)

soak: .venv/.bench
	PYTHONPATH=tests:tests/broker $(BIN)/python -m benchmarks.soak $(ARGS)

.venv/peer: | $(BIN)/uv
	$(BIN)/uv venv --quiet --no-project --python $(PEER_PYTHON) $@
	$(BIN)/uv pip install --quiet --python $@ superkmeans

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".$(if $(filter base,$*),,[$*])"
	@touch $@
