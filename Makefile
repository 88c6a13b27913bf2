ARCH := $(shell uname -m)
CUDA := $(CURDIR)/.deps/cuda/targets/$(ARCH)-linux
LINT := $(CURDIR)/.deps/lint/bin
PYTHON := $(CURDIR)/.deps/python/bin/python
JAX := $(CURDIR)/.deps/jax/bin/python
WHEEL := $(CURDIR)/.deps/wheel/bin
PJRT := $(CURDIR)/.deps/xla/pjrt/pjrt_cpu.so
SIM := $(CURDIR)/.deps/sim
PYTEST := -m pytest -q -rs --import-mode=importlib
BUILD := CGO_ENABLED=0 go build -ldflags='-s -w'
# The compiler and the linters collect garbage less often with a larger heap. The tests measure theirs, and do not get it.
HEAP := 400
# The tests wait about as long as they compute, so twice as many run as there are cores.
# "make lint" runs vet already.
GOTEST := GOGC=$(HEAP) go test -exec 'env -u GOGC' -vet=off -timeout 40m -p $(shell echo $$((2 * $$(nproc))))
GORGONIA := CGO_CFLAGS='-O2 -w -I$(CUDA)/include' CGO_LDFLAGS='-L$(CUDA)/lib/stubs'
KIT := dist/gpu-kit
VERSION ?= $(shell git describe --tags --always --dirty)
DIST_ARCHES ?= amd64 arm64
# Tests keep their compiled code out of the user's own cache.
export BACKPLANE_CACHE ?= $(CURDIR)/.deps/cache

# These build on macOS and Windows too.
PORTABLE := ./host/... ./sdk/... ./dlpack ./half ./blas ./collective/... ./conformance/... ./plugins/... ./cmd/... ./examples/saxpy \
	./internal/sys/...

# The race detector runs on these in "make test". The last uses the host and a plugin from many goroutines at once.
RACY := ./host/internal/... ./internal/transport/ring ./testbed/model

# They are targets of their own, so that the core which the Go tests leave takes some of them. They need "make site" first.
PYTHON_TESTS := test-torch test-binding test-llama test-jax

.PHONY: all deps quick race test test-go test-python $(PYTHON_TESTS) conform wine lint generate wheel site dist gpu-kit bench clean

all:
	$(BUILD) -o bin/ ./cmd/... ./plugins/...

deps:
	scripts/deps.sh
	$(MAKE) -s -C testbed/sim

# The Go tests that need nothing from .deps, whether or not that has been fetched.
quick:
	BACKPLANE_TEST_QUICK=1 CGO_ENABLED=0 $(GOTEST) -short ./...

# A test whose dependency could not be fetched says so, and is skipped outside CI.
test:
	-scripts/deps.sh
	$(MAKE) -s -C testbed/sim
	$(MAKE) -j2 test-go test-python

# The longest packages start first.
test-go:
	CGO_ENABLED=0 $(GOTEST) ./testbed/release ./testbed/project ./...
	cd examples/prometheus && CGO_ENABLED=0 $(GOTEST) .
	$(MAKE) race PACKAGES='$(RACY)'

# It also checks the order in which the host takes its locks. A process that has the race detector sleeps for a second
# before it exits, unless GORACE says otherwise, and the tests start hundreds.
PACKAGES ?= ./...
race:
	GORACE=atexit_sleep_ms=0 $(GOTEST) -race -short -tags backplane_lockrank $(PACKAGES)

# JAX has an environment of its own, so that PyTorch's does not hold its version back. The release's tests have a
# process of their own, because their conftest.py would point today's tests at a simulator that is not there.
test-python:
	@if [ -x $(PYTHON) ] && [ -x $(JAX) ] && [ -x $(WHEEL)/hatchling ] && [ -f $(PJRT) ]; then \
		$(MAKE) site && $(MAKE) --output-sync $(PYTHON_TESTS); \
	else \
		echo 'the Python tests need .deps/python, .deps/jax, .deps/wheel and .deps/xla, from "make deps"'; [ "$$CI" != true ]; \
	fi

$(PYTHON_TESTS): export PYTHONPATH := $(CURDIR)/.deps/site
test-torch:
	$(PYTHON) $(PYTEST) bindings/python/tests/test_torch.py
test-binding:
	$(PYTHON) $(PYTEST) bindings/python/tests --ignore bindings/python/tests/test_torch.py
	$(PYTHON) $(PYTEST) .deps/release-bec826f/bindings/python/tests/test_cpu.py
test-llama:
	$(PYTHON) $(PYTEST) examples/llama
test-jax:
	BACKPLANE_PJRT_LIBRARY=$(PJRT) $(JAX) $(PYTEST) testbed/producers/test_jax.py testbed/producers/test_training.py

# The whole suite on the simulated GPUs, where "make test" shortens it.
conform: all deps
	BACKPLANE_CUDA_LIBRARY=$(SIM)/libcuda.so.1 BACKPLANE_HIP_LIBRARY=$(SIM)/libamdhip64.so bin/backplane conform cuda hip

# It needs Debian's wine, wine64 and gcc-mingw-w64-x86-64-win32. With FLAGS=-short it only builds, and needs no Wine.
wine:
	CGO_ENABLED=0 $(GOTEST) -count=1 -v -tags wine $(FLAGS) ./testbed/wine

lint: export GOGC := $(HEAP)
lint:
	scripts/deps.sh lint cuda
	$(GORGONIA) $(LINT)/golangci-lint run --build-tags gorgonia,gpu,wine ./...
	$(LINT)/golangci-lint run --build-tags backplane_lockrank,backplane_nogrpc ./internal/base/lock ./internal/load ./sdk/plugin ./testbed/engine
	set -e; for system in darwin/arm64 windows/amd64; do \
		export GOOS=$${system%/*} GOARCH=$${system#*/} CGO_ENABLED=0; \
		go vet $(PORTABLE); \
		$(LINT)/golangci-lint run ./internal/sys/...; \
	done
	GOOS=windows CGO_ENABLED=0 $(LINT)/golangci-lint run ./testbed/wine
	cd examples/prometheus && $(LINT)/golangci-lint run ./...
	cd bench/goxla && $(LINT)/golangci-lint run ./...
	cd examples/extension && $(LINT)/golangci-lint run ./...
	$(LINT)/ruff check .
	$(LINT)/ruff format --check .
	$(LINT)/mypy
	PATH="$(LINT):$$PATH" cython-lint bindings/python/native/*.p[xy][ix]

generate:
	scripts/deps.sh lint cuda
	cd sdk/proto && $(LINT)/buf generate
	go test ./plugins/cuda ./conformance -run 'PTX|Listed' -update

# auditwheel checks what the wheel needs of a system, and gives it the manylinux tag that says so.
wheel:
	scripts/deps.sh wheel
	rm -rf dist/backplane-*.whl dist/linux
	GOGC=$(HEAP) $(WHEEL)/hatchling build --target wheel --directory dist/linux
	PATH="$$PATH:$(WHEEL)" auditwheel repair --wheel-dir dist dist/linux/*.whl
	rm -r dist/linux

# The Python tests and benchmarks take the package from .deps/site.
site: wheel
	$(PYTHON) -m pip install --quiet --no-index --upgrade --root-user-action ignore --target .deps/site dist/backplane-*.whl

dist:
	set -e; for arch in $(DIST_ARCHES); do \
		name=backplane-$(VERSION)-linux-$$arch; \
		rm -rf dist/$$name; mkdir -p dist/$$name/include; \
		GOARCH=$$arch CGO_ENABLED=0 go build -ldflags='-s -w -X main.release=$(VERSION)' -o dist/$$name/bin/ ./cmd/... ./plugins/...; \
		cp sdk/include/*.h sdk/proto/*.proto plugins/cpu/include/*.h dist/$$name/include; \
		cp -r LICENSE docs dist/$$name; cp scripts/archive-README.md dist/$$name/README.md; \
		sed -Ei 's/\[([^]]*)\]\(\.\.\/[^)]*\)/\1/g' dist/$$name/docs/*.md; \
		tar -C dist --owner=0 --group=0 --mode=a+rX -czf dist/$$name.tar.gz $$name; \
		rm -r dist/$$name; \
	done
	cd dist && sha256sum backplane-$(VERSION)-linux-*.tar.gz >SHA256SUMS

# The benchmarks that need no GPU.
bench: all deps site
	$(BUILD) -o bin/bench ./bench
	cd bench/goxla && go build -o ../../bin/goxla .
	BACKPLANE_PJRT_LIBRARY=$(PJRT) bin/bench cpu bin
	for library in "" none; do BACKPLANE_BLAS_LIBRARY=$$library PYTHONPATH=.deps/site $(PYTHON) bench/product.py || exit; done

gpu-kit: wheel
	scripts/deps.sh cuda cuda13 cuda-tools hip5
	rm -rf $(KIT)
	mkdir -p $(KIT)/gorgonia $(KIT)/peers $(KIT)/python $(KIT)/docs
	$(BUILD) -o $(KIT)/ ./cmd/backplane ./bench ./examples/saxpy ./examples/failover ./examples/inference ./examples/llama ./examples/allreduce
	CGO_ENABLED=0 go test -c -tags gpu -ldflags='-s -w' -o $(KIT)/ ./testbed/gpu ./testbed/engine ./plugins/xla
	$(GORGONIA) go build -tags gorgonia -ldflags='-s -w' -o $(KIT)/gorgonia/ ./cmd/backplane ./examples/gorgonia
	$(GORGONIA) go build -tags gorgonia -ldflags='-s -w' -o $(KIT)/peers/ ./bench/gorgonia
	for peer in driver fault; do $(CC) -O2 -Wall -Werror -I$(CUDA)/include bench/peers/$$peer.c -o $(KIT)/peers/$$peer -L$(CUDA)/lib/stubs -lcuda || exit; done
	cp bench/peers/c10.cc bench/peers/peer.h plugins/cuda/probes.ptx $(KIT)/peers
	testbed/hip-on-cuda/build.sh .deps/cuda13/targets/$(ARCH)-linux .deps/hip5/usr/include $(KIT)/libamdhip64.so
	$(WHEEL)/python -m zipfile --extract dist/backplane-*.whl $(KIT)/python
	ln -sf ../../backplane $(KIT)/python/backplane/backplane
	cp -r bindings/python/tests testbed/producers examples/llama/test_llama.py $(KIT)/python
	for version in cuda cuda13; do python3 testbed/producers/nvrtc.py .deps/$$version $(KIT)/python/producers/$$version || exit; done
	cp docs/frameworks.md docs/python.md docs/triton.md docs/pytorch.md $(KIT)/docs
	cp testbed/gpu/run.sh testbed/gpu/overlap.py bench/llama.py bench/jax_token.py bench/calls.py bench/isolated.py bench/pytorch.py bench/allreduce.py sdk/include/backplane_host.h $(KIT)
	tar -C dist -c gpu-kit | xz -T2 --x86 --lzma2=preset=2,dict=128MiB,depth=24,nice=128 --block-size=110MiB >$(KIT).partial
	mv $(KIT).partial $(KIT).tar.xz
	@[ $$(stat -c %s $(KIT).tar.xz) -lt 50331648 ] || { echo 'the kit is over 48 MiB'; exit 1; }

clean:
	rm -rf bin dist
