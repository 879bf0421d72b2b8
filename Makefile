PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu lint bench-env headline etcd

demo: .venv/.ready
	$(BIN)/paceline demo

# Many tests wait for a timeout, hence three at once. Many start Python, hence its caches.
test: .venv/.ready
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 3

# With the Python of a machine that has a GPU, since its torch must suit the driver.
gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -q -n 6 -m gpu
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu --rounds 1

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench-env: .venv/.ready
	$(BIN)/pip install -q -e ".[bench]"

# The README's table. It makes network namespaces, so it needs root and iproute2.
headline: bench-env
	$(BIN)/python -m benchmarks.headline

# Debian's server, for the tests. It is only unpacked, since to install it would start a service.
etcd: .venv/.ready
	apt-get update -qq || true
	cd .venv && apt-get download -qq etcd-server && dpkg -x etcd-server_*.deb etcd && rm etcd-server_*.deb
	ln -sf ../etcd/usr/bin/etcd $(BIN)/etcd

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
