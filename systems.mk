# Real containers and two emulated machines for the tests. Their images are unpacked from Debian's packages.

SYSTEMS := build/systems
# Unpacking runs no package's scripts, so it is quick and works for another processor too.
UNPACK := nice mmdebstrap --quiet --variant=extract --dpkgopt='path-exclude=/usr/share/doc/*'
BASE_PACKAGES := base-files,dash,coreutils,grep,mpich

.PHONY: container-images test-systems

# Without root, mmdebstrap or micromamba this makes nothing, and the tests say what they lack.
CAN_UNPACK := $(and $(filter 0,$(shell id -u)),$(shell command -v mmdebstrap),$(shell command -v micromamba))
container-images: $(if $(CAN_UNPACK),$(SYSTEMS)/image.tar $(OLD_ROOT))

$(SYSTEMS)/tools/bin/apptainer:
	micromamba create -q -y -p "$(CURDIR)/$(SYSTEMS)/tools" -c conda-forge apptainer=1.4 docker-cli

# The libraries are those that Python and numpy need, for a monitor inside the container.
$(SYSTEMS)/image.tar: | $(SYSTEMS)/tools/bin/apptainer
	rm -rf $(SYSTEMS)/image $(SYSTEMS)/unpacked
	$(UNPACK) --include=$(BASE_PACKAGES),libffi8,libssl3,libstdc++6,libbz2-1.0,liblzma5,zlib1g \
	    bookworm $(SYSTEMS)/unpacked
	$(SYSTEMS)/tools/bin/apptainer --quiet build --sandbox $(SYSTEMS)/image $(SYSTEMS)/unpacked
	tar -C $(SYSTEMS)/unpacked -cf $@.part . && mv $@.part $@
	rm -r $(SYSTEMS)/unpacked

$(SYSTEMS)/x86_64/.made:
	rm -rf $(@D) && mkdir -p $(SYSTEMS)
	$(UNPACK) --include=linux-image-amd64,busybox-static bookworm $(@D)
	touch $@

# Debian 13 builds everything with pointer authentication. Its Python would take minutes to compile its own
# modules under emulation, so the same version does that here.
ARM_PYTHON := $(SYSTEMS)/python3.13/bin/python
$(SYSTEMS)/aarch64/.made: | $(ARM_PYTHON)
	rm -rf $(@D)
	$(UNPACK) --arch=arm64 trixie $(@D) \
	    --include=$(BASE_PACKAGES),linux-image-arm64,busybox-static,python3,libmpich-dev,libstdc++6
	$(ARM_PYTHON) -m compileall -q $(@D)/usr/lib/python3.13
	touch $@

$(ARM_PYTHON):
	micromamba create -q -y -p "$(CURDIR)/$(SYSTEMS)/python3.13" -c conda-forge python=3.13

# Each guest installs its wheel. They need the cores to themselves, or the monitor's own timeouts trip.
test-systems: dist container-images $(SYSTEMS)/x86_64/.made $(SYSTEMS)/aarch64/.made
	$(BIN)/python -m pytest tests/systems/on_*.py $(ARGS)
