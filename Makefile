PYTHON ?= python3
# The release that the tests are run with. Any PyTorch from 2.11 on will do: make test TORCH=torch
TORCH ?= torch==2.13.0
PROMPT ?= Explain in two sentences why the sky is blue.
export PROMPT
# Where the environments of test-vllm-oldest, test-lm-eval and test-oldest go.
VENVS ?= .

# Compiling every installed module takes minutes, so Python compiles those that it imports, and must keep them.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(@D)/bin/pip install --quiet --no-compile

BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal
LM_EVAL := $(VENVS)/.venv-lm-eval
OLDEST := $(VENVS)/.venv-oldest
VLLM_OLDEST := $(VENVS)/.venv-vllm-oldest

.PHONY: demo test test-vllm test-vllm-oldest test-lm-eval test-oldest test-install test-releases test-catalogue lint

demo: .venv/installed
	$(BIN)/surefoot generate "$$PROMPT"

test: .venv/installed
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# Real vLLM, on the CPU. ARGS go to pytest.
test-vllm: .venv-vllm/installed
	.venv-vllm/bin/python -m pytest tests/vllm $(ARGS)

# The same on the oldest supported vLLM.
test-vllm-oldest: $(VLLM_OLDEST)/installed
	$(VLLM_OLDEST)/bin/python -m pytest tests/vllm $(ARGS)

# SmolLM2 under lm-evaluation-harness, with our attention and with Transformers' own.
test-lm-eval: $(LM_EVAL)/installed
	$(LM_EVAL)/bin/python -m pytest tests/integrations/test_lm_eval.py $(ARGS)

# The suite on the oldest supported Triton and Transformers. ARGS replace the default, all tests in parallel.
# It has a kernel cache of its own, or it would reuse what the newest Triton compiled. The pytest plugin that
# .venv's huggingface_hub declares does not exist in the older one here.
test-oldest: $(OLDEST)/installed
	SUREFOOT_CACHE_DIR="$(abspath $(OLDEST))/kernels" \
		$(OLDEST)/bin/python -m pytest -p no:huggingface_hub $(or $(ARGS),$(PARALLEL))

# Installs a wheel of the checkout, and its last commit by git URL, and runs the commands from elsewhere.
test-install: .venv/installed
	$(BIN)/pytest tests/installation.py $(ARGS)

# Runs each release's programs on the checkout, and opens what that release's own code stores. It needs git's history.
test-releases: .venv/installed
	$(BIN)/pytest tests/releases.py $(ARGS)

# On a GPU: compiles the bundle of --all, and serves random models from it alone.
test-catalogue: .venv/installed
	$(BIN)/pytest tests/whole_catalogue.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)" --editable ".[dev]"
	touch $@

# Makes the target's environment on top of .venv: what it does not install itself, such as PyTorch, comes from there.
define overlay
$(PYTHON) -m venv $(@D)
$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> "$$(echo $(@D)/lib/*/site-packages)/surefoot-base.pth"
endef

# vLLM wants an older Transformers, so it cannot go in .venv.
.venv-vllm/installed: VLLM := 0.36.0
.venv-vllm/installed: FORMATS := --requirement tests/vllm/formats.txt
# Only their packing code runs. They go beside the environment, since one ships a package named tests.
.venv-vllm/installed: PACKERS = $(INSTALL) --no-deps --upgrade --target $(@D)/packers autoawq==0.2.9 && \
	$(INSTALL) --no-deps --upgrade --target $(@D)/packers auto-gptq==0.7.1 \
		--only-binary :all: --python-version 3.11 --platform manylinux2014_x86_64
$(VLLM_OLDEST)/installed: VLLM := 0.35.0
# Images need only torchvision's transforms. Its compiled operators do not load beside a CPU build of PyTorch, so the
# module that refers to them is emptied.
.venv-vllm/installed $(VLLM_OLDEST)/installed: .venv/installed tests/vllm/requirements.txt tests/vllm/formats.txt
	$(overlay)
	$(INSTALL) --requirement tests/vllm/requirements.txt $(FORMATS)
	$(INSTALL) --no-deps vllm==$(VLLM) xgrammar==0.2.9 compressed-tensors==0.20.1 torchvision==0.28.0
	$(PACKERS)
	: > "$$(echo $(@D)/lib/*/site-packages)/torchvision/_meta_registrations.py"
	touch $@

$(LM_EVAL)/installed: .venv/installed
	$(overlay)
	$(INSTALL) "lm_eval[hf]==0.4.13"
	touch $@

# Triton 3.6's interpreter cannot use NumPy 2.4.
$(OLDEST)/installed: .venv/installed
	$(overlay)
	$(INSTALL) triton==3.6.0 transformers==5.17.0 "numpy<2.4"
	touch $@
