# Wheels with the probes built in, so that a user needs no compiler. Make them on x86-64.

WHEEL_WORK := build/wheels
# wheel_for MACHINE,PROBES
define wheel_for
	$(BIN)/python -m wheel unpack -d $(WHEEL_WORK)/$(1) $(WHEEL_WORK)/*.whl
	cp $(2) $(WHEEL_WORK)/$(1)/*/nvtop_py/collectors/probes/
	sed -i 's/^Tag: .*/Tag: py3-none-manylinux_2_17_$(1)/' $(WHEEL_WORK)/$(1)/*/*.dist-info/WHEEL
	$(BIN)/python -m wheel pack -d dist $(WHEEL_WORK)/$(1)/*
endef

.PHONY: dist

# The first wheel is built with no compiler, and each machine's probes are then put into a copy of it.
dist: probes-old-glibc probes-aarch64 | .venv/.dev
	rm -rf dist $(WHEEL_WORK) && mkdir -p dist $(WHEEL_WORK)
	CC=false $(BIN)/python -m build --outdir $(WHEEL_WORK) >$(WHEEL_WORK)/log 2>&1 || { cat $(WHEEL_WORK)/log; false; }
	mv $(WHEEL_WORK)/*.tar.gz dist/
	$(call wheel_for,x86_64,$(PROBES))
	$(call wheel_for,aarch64,$(PROBE_KINDS:%=build/aarch64/libnvtop_py_%.so))
