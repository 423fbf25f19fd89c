PYTHON ?= python3
# The release that the tests are run with. Any PyTorch from 2.11 on will do: make test TORCH=torch
TORCH ?= torch==2.13.0
PROMPT ?= Explain in two sentences why the sky is blue.
export PROMPT

BIN := .venv/bin

.PHONY: demo test test-vllm lint

demo: .venv/installed
	$(BIN)/surefoot generate "$$PROMPT"

test: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# Real vLLM, on the CPU. ARGS go to pytest.
test-vllm: .venv-vllm/installed
	.venv-vllm/bin/python -m pytest tests/vllm $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

# On top of .venv, whose PyTorch it uses. vLLM wants an older Transformers, so it cannot go in there.
.venv-vllm/installed: .venv/installed tests/vllm/requirements.txt
	$(PYTHON) -m venv .venv-vllm
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(echo .venv-vllm/lib/*/site-packages)/surefoot-base.pth"
	.venv-vllm/bin/pip install --quiet --no-compile --requirement tests/vllm/requirements.txt
	.venv-vllm/bin/pip install --quiet --no-compile --no-deps vllm==0.35.0 xgrammar==0.2.9 compressed-tensors==0.20.1
	touch $@
