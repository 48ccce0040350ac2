# Each target sets up what it needs, in ~/.cache/kv-patches. CONTRIBUTING.md describes them.
export UV_SYSTEM_CERTS := 1
unexport PYTHONDONTWRITEBYTECODE

ENVIRONMENT := python3 -m tools.environments
NOX = lint=$$($(ENVIRONMENT) lint) && "$$lint/bin/nox" --stop-on-first-error --session

.PHONY: verify test lint matrix survey backport upstream bench docs example system

verify: system
	@engine=$$($(ENVIRONMENT) vllm-0.26.0) && "$$engine/bin/kv-patches" verify

# DEVICE=cuda or DEVICE=npu runs the end-to-end tests there. RELEASE=0.27.1 runs one release.
test matrix upstream bench: system
	@$(NOX) $@

lint docs:
	@$(NOX) $@

# PATCHES limits it to some patches or areas, and shows the state of each on every release.
survey:
	@lint=$$($(ENVIRONMENT) lint) && "$$lint/bin/python" -m tools.survey $$PATCHES

# TARGET is a release, or the path of an engine checkout. BASE is the release whose dependencies a checkout gets.
backport: system
	@lint=$$($(ENVIRONMENT) lint) && "$$lint/bin/python" -m tools.backport "$$TARGET" $${BASE:+--base "$$BASE"}

# CONNECTOR is mooncake or nixl.
example: system
	@engine=$$($(ENVIRONMENT) vllm-0.26.0) && PATH="$$engine/bin:$$PATH" examples/prefill_decode/serve.sh

system:
	@tools/system-packages mooncake
