# Each target installs what it needs. Tools and build products go in ~/.cache/headroom-dev.
cargo := tests/setup/with-build-env cargo
long_test = $(cargo) test --locked $(2) --workspace --test e2e -- --ignored --nocapture --test-threads=1 $(1)
# These end-to-end tests take seconds, and need no Bazel.
quick_tests := structure:: manual:: roles:: execution::

.PHONY: help demo check test lint install dist test-platforms test-bazel test-abseil test-xla test-upstream-xla test-projects test-llvm test-clients test-backends test-parking-architectures test-chunk-vectors test-chaos test-gpu fuzz bench bench-transfers bench-upstream-xla bench-users screenshots simulate record-trace record-xla-guesses

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 28

demo: ## Start a farm, and watch it park a compile of a Bazel build, and resume it
	@$(cargo) build --locked -p headroom
	@tests/setup/with-build-env tests/demo

check: lint ## Run the linters and the quick tests; do this before each commit
	$(cargo) test --locked --workspace --lib -- --skip contract_tests::shared
	$(cargo) test --locked --workspace --test e2e -- $(quick_tests)

test: ## Run the tests, with real Bazel 7.7 and g++
	$(cargo) test --locked --workspace

lint: ## Run rustfmt, clippy, rustdoc, cargo-deny, shellcheck, eslint and tsc
	$(cargo) fmt --all --check
	@# cargo does not find these files, since a macro declares them.
	tests/setup/with-build-env rustfmt --edition 2024 --check tests/e2e/contract/*.rs
	$(cargo) clippy --locked --workspace --all-targets -- -D warnings
	@# With --examples the dependencies have the same features as for clippy, and are not checked again.
	RUSTDOCFLAGS='-D warnings' $(cargo) doc --locked --workspace --no-deps --document-private-items --lib --bin headroom --examples
	tests/setup/with-build-env "$$(tests/setup/tool cargo-deny)" --locked check bans licenses sources
	git grep -lE '^(#!/.*(ba)?sh|# shellcheck shell)' -- ':!*.rs' ':!*.md' ':!*.txt' | xargs "$$(tests/setup/tool shellcheck)" -x
	bin=$$(tests/setup/tool script-checks) && export PATH="$$bin:$$PATH" NODE_PATH="$$bin/.." && \
	  eslint eslint.config.cjs server/src/web && tsc --noEmit --checkJs --strict --target es2022 server/src/web/live.js

install: ## Install headroom, with RocksDB compiled in, in PREFIX/bin (default ~/.cargo/bin)
	BUNDLED_ROCKSDB=1 $(cargo) install --locked --path cli $(if $(PREFIX),--root "$(PREFIX)")

dist: ## Build packages that need only glibc 2.17: headroom for x86-64, and headroom-worker for x86-64 and ppc64le
	deploy/dist

test-platforms: ## Test a ppc64le worker under qemu, nvcc, a module's GCC, and real jaxlib wheels
	$(call long_test,real_platforms::)

test-bazel: ## Build and test an example with Bazel 4.2, 5.4, 6.5, 7.7, 8.7 and 9.0
	$(cargo) test --locked --workspace --test e2e -- --include-ignored --test-threads=1 bazel:: build_events:: differential:: init:: jax:: offline:: tls:: transfers::bazel

test-abseil: ## Build Abseil on two workers, kill one, and compare with a local build
	$(call long_test,workloads::abseil)

test-xla: ## Build XLA's heaviest files on a 2.75 GiB worker
	$(call long_test,workloads::xla,--release)

test-upstream-xla: ## Build XLA from TensorFlow's own BUILD files after `headroom init`, in a sandbox on 3 GiB
	$(call long_test,upstream_xla::builds)

test-projects: ## Build cctz and yaml-cpp after `headroom init`, and run their tests
	$(call long_test,workloads::project)

test-llvm: ## Build part of LLVM after `headroom init --cmake`, on a 700 MiB worker, and run its tests
	$(call long_test,cmake::llvm)

test-clients: ## Run older Bazels, recc, BuildBox's tools, Siso, justbuild, Please, Pants, moon, BuildGrid's client and BuildStream
	$(call long_test,clients:: init::a_client_with_no_compiler)

test-backends: ## Run the memory tests on cgroup v2, cgroup v1 and /proc, in virtual machines
	$(call long_test,backends::)

test-parking-architectures: ## Run the parking crate's tests on aarch64 and ppc64le kernels, in virtual machines
	tests/guest/parking.sh aarch64
	tests/guest/parking.sh ppc64le

test-chunk-vectors: ## Check the chunker against the Remote Execution API's test VECTORS, and the INPUT that they name
	VECTORS=$(abspath $(VECTORS)) INPUT=$(abspath $(INPUT)) $(cargo) test --locked --workspace --lib -- --ignored chunking::

test-chaos: ## Repeat Bazel builds through 200 kills, freezes, cuts and full disks; SEED and FAULTS change that
	$(call long_test,chaos::)

test-gpu: ## On a host with an NVIDIA GPU and nvcc, check detection and leasing
	$(cargo) build --locked -p headroom
	tests/setup/with-build-env sh -c 'tests/gpu "$$CARGO_TARGET_DIR/debug/headroom"'

fuzz: ## Fuzz the parsers that Headroom has of its own, for SECONDS each (default 120)
	tests/fuzz/run $(SECONDS)

bench: ## Time transfers, look-ups and actions; PEER=grpc://HOST:PORT compares another server. See docs/performance.md
	$(cargo) build --locked --release -p headroom -p headroom-bench
	tests/setup/with-build-env tests/bench/run $(or $(PART),speed) $(if $(PEER),peer=$(PEER)) $(ARGS)

bench-transfers: ## Measure the bytes that a relink moves and stores, and that workers fetch with and without locality
	$(call long_test,transfers::measure)

bench-upstream-xla: ## Time upstream XLA in a sandbox against a local build; TARGET and RUNS change what is built
	$(cargo) build --locked --release -p headroom -p headroom-bench
	PROGRAM_UNDER_TEST=$$(tests/setup/with-build-env printenv CARGO_TARGET_DIR)/release/headroom $(call long_test,upstream_xla::time)

bench-users: ## As root, time login, status and usage on a farm that 1,000 Unix users have used
	$(call long_test,university::a_thousand)

screenshots: ## Save pictures of every page, in light, dark and narrow, in DIR (default /tmp/headroom-screenshots)
	SCREENSHOTS=$(abspath $(or $(DIR),/tmp/headroom-screenshots)) $(cargo) test --locked --workspace --test e2e -- --test-threads=1 pages::

simulate: ## Compare the scheduler with an oracle and with baselines; ARGS=--help lists the options
	@$(cargo) run --quiet --locked --release -p headroom-simulator -- $(ARGS)

record-trace: ## Compile XLA's files one at a time, and store their peaks and times for the simulator
	$(call long_test,workloads::record,--release)

record-xla-guesses: ## Build upstream XLA, and store its files' peaks and times as the first guesses that Headroom ships
	$(call long_test,upstream_xla::record)
