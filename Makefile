MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
SHELL_SCRIPTS := .ci/run scripts/setup tests/platforms/isolated $(wildcard launch/*.sh launch/*.sbatch)

.PHONY: help demo test quick simulate soak under-load dynamo ray platforms lint setup

help:
	@echo 'make demo         start two engines and a router, and show a hand-off'
	@echo 'make demo ONCE=1  the same, then exit (MODEL= picks the model, ARGS= goes to `up`)'
	@echo 'make test         every test, real engines included (ARGS= goes to pytest)'
	@echo 'make quick        the quick tests, in about a minute'
	@echo 'make simulate     100,000 schedules of the protocol under faults (ARGS=--help)'
	@echo 'make soak         10,000 hand-offs over real NIXL, with aborts, freezes and kills (ARGS=--help)'
	@echo 'make under-load   busy, paused and stuck engines, with this connector and the built-in one (ARGS=--help)'
	@echo 'make dynamo       the recipe for Dynamo, on real Dynamo in a private network (ARGS= goes to pytest)'
	@echo 'make ray          the same for Ray Serve'
	@echo 'make platforms    both'
	@echo 'make lint         ruff, mypy, the import rules and shellcheck'

demo:
	@python="$$(scripts/setup demo)" && exec "$$python" -m nixl_connector up '$(MODEL)' \
		$(if $(filter-out 0 no false,$(ONCE)),--once,--demo) $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder $(ARGS)

quick: setup
	$(BIN)/pytest -q -m 'not slow and not engines' $(ARGS)

simulate: setup
	$(BIN)/python -m tests.simulator $(ARGS)

soak: setup
	$(BIN)/python -m tests.with_nixl.soak $(ARGS)

under-load: setup
	$(BIN)/python -m tests.e2e.under_load $(ARGS)

dynamo ray:
	@scripts/setup $@
	$(BIN)/python -m tests.platforms $@ $(ARGS)

platforms: dynamo ray

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck $(SHELL_SCRIPTS)

setup:
	@scripts/setup test
