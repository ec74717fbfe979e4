# Needs only Python 3, Node.js and make. Everything else is installed inside this folder.

PYTHON ?= python3
UV_VERSION := 0.13.15
UV := .tools/uv-$(UV_VERSION)/bin/uv
PAGE := agent/kame_agent/web/static/index.html
PAGE_SOURCES := $(shell find frontend -name node_modules -prune -o -type f -print)
NODE_MODULES := frontend/node_modules/.package-lock.json

.DELETE_ON_ERROR:
.PHONY: run setup setup-dev test check test-in-process test-frontend lint

## Start `kame serve`. Flags go in ARGS, as in: make run ARGS="--model echo"
run: setup
	.venv/bin/kame serve $(ARGS)

## Install what `kame` needs, in the builds that suit the NVIDIA driver if there is one.
## Add extras with: make setup EXTRAS="sip mcp". --inexact keeps those that you have added before.
setup: $(UV) $(PAGE)
	@echo "Installing with the extra 'voice', whose piper-tts is under the GPL."
	$(PYTHON) -m deploy.sync $(UV) --inexact --no-dev --extra voice $(addprefix --extra ,$(EXTRAS))

setup-dev: $(UV) $(PAGE)
	$(PYTHON) -m deploy.sync $(UV) --all-extras

## Run every test, or some: make test ARGS=tests/kame_engine
test: setup-dev $(if $(ARGS),,test-frontend)
ifdef ARGS
	.venv/bin/pytest $(ARGS)
else
	tests/run.sh
endif

## Lint, and run the quick tests that start no server and load no downloaded model.
check: setup-dev
	$(MAKE) --jobs 2 --keep-going --output-sync --assume-old setup-dev lint test-in-process test-frontend

test-in-process: setup-dev
	tests/run.sh --in-process

test-frontend: $(NODE_MODULES)
	npm --prefix frontend test

lint: setup-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	npm --prefix frontend run lint
	npm --prefix frontend run typecheck

# Debian's Python may come without venv or without pip, so either will do.
$(UV):
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --upgrade --target .tools/uv-$(UV_VERSION) uv==$(UV_VERSION) \
		|| { $(PYTHON) -m venv .tools/uv-$(UV_VERSION) && .tools/uv-$(UV_VERSION)/bin/pip install --quiet uv==$(UV_VERSION); } \
		|| { echo "error: $(PYTHON) could not install uv. It needs pip or venv (apt install python3-venv)." >&2; exit 1; }

$(NODE_MODULES): frontend/package.json frontend/package-lock.json
	npm --prefix frontend ci --include=dev --no-audit --no-fund

$(PAGE): $(NODE_MODULES) $(PAGE_SOURCES)
	npm --prefix frontend run build
