# The probes, built in place without pip, and the checks that they load on old and other machines.

PROBE_SOURCES := collectors/probes
PROBE_KINDS := mpi cuda nccl
PROBES := $(PROBE_KINDS:%=$(PROBE_SOURCES)/libnvtop_py_%.so)
PROBE_FLAGS := $(shell cat $(PROBE_SOURCES)/compile.flags)
PROBE_LINK := $(shell cat $(PROBE_SOURCES)/link.flags)
PROBE_WARNINGS := -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla
ZIG ?= .venv/bin/python -m ziglang
OLD_ROOT := .sysroot/2.17/x86_64-conda-linux-gnu/sysroot
probe_sources = $(wildcard $(PROBE_SOURCES)/$(1)/*.c $(PROBE_SOURCES)/shared/*.c)

.PHONY: probes probes-strict probes-old-glibc probes-aarch64

probes: $(PROBES)

# Moved into place, so that a running job keeps the library that it has mapped.
.SECONDEXPANSION:
$(PROBE_SOURCES)/libnvtop_py_%.so: $$(call probe_sources,$$*) $(wildcard $(PROBE_SOURCES)/*/*.h $(PROBE_SOURCES)/*.flags)
	$(CC) -shared $(PROBE_FLAGS) $(filter %.c,$^) $(PROBE_LINK) -o $@.$$$$ && mv $@.$$$$ $@

probes-strict: $(PROBE_KINDS:%=probes-strict-%)
probes-strict-%:
	$(CC) -shared $(PROBE_FLAGS) $(PROBE_WARNINGS) $(call probe_sources,$*) $(PROBE_LINK) -o /dev/null

$(OLD_ROOT):
	micromamba create -q -y -p "$(CURDIR)/.sysroot/2.17" -c conda-forge sysroot_linux-64=2.17

# The old loader binds every symbol at once, and the program fails unless the probe's entry is there.
probes-old-glibc: $(PROBES) | $(OLD_ROOT)
	mkdir -p build
	$(CC) --sysroot=$(OLD_ROOT) -B$(OLD_ROOT)/usr/lib64 -L$(OLD_ROOT)/lib64 -L$(OLD_ROOT)/usr/lib64 \
	    tests/support/programs/load_probe.c -ldl -o build/load_probe
	$(OLD_ROOT)/lib64/ld-linux-x86-64.so.2 --inhibit-cache --library-path $(OLD_ROOT)/lib64 build/load_probe 2.17 \
	    $(word 1,$(PROBES)) MPI_Init $(word 2,$(PROBES)) InitializeInjection $(word 3,$(PROBES)) ncclProfiler_v5

probes-aarch64: $(PROBE_KINDS:%=probes-aarch64-%)
$(PROBE_KINDS:%=probes-aarch64-%): probes-aarch64-%:
	mkdir -p build/aarch64
	$(ZIG) cc -target aarch64-linux-gnu.2.17 -shared $(PROBE_FLAGS) -Werror $(call probe_sources,$*) \
	    -Wl,-z,defs -ldl -lpthread -o build/aarch64/libnvtop_py_$*.so
