# Real containers and two emulated machines for the tests. Their images are unpacked from Debian's packages.

SYSTEMS := build/systems
# Unpacking runs no package's scripts, so it is quick and works for another processor too.
UNPACK := nice mmdebstrap --quiet --variant=extract --dpkgopt='path-exclude=/usr/share/doc/*'
BASE_PACKAGES := dash,coreutils,grep,mpich

.PHONY: container-images test-systems

# Without root, mmdebstrap or micromamba this makes nothing, and the tests say what they lack.
CAN_UNPACK := $(and $(filter 0,$(shell id -u)),$(shell command -v mmdebstrap),$(shell command -v micromamba))
container-images: $(if $(CAN_UNPACK),$(SYSTEMS)/image.tar)

$(SYSTEMS)/tools/bin/apptainer:
	micromamba create -q -y -p "$(CURDIR)/$(SYSTEMS)/tools" -c conda-forge apptainer=1.4 docker-cli

# The libraries are those that Python and numpy need, for a monitor inside the container.
$(SYSTEMS)/image.tar: | $(SYSTEMS)/tools/bin/apptainer
	rm -rf $(SYSTEMS)/image $(SYSTEMS)/unpacked
	$(UNPACK) --include=$(BASE_PACKAGES),base-files,libffi8,libssl3,libstdc++6,libbz2-1.0,liblzma5,zlib1g \
	    bookworm $(SYSTEMS)/unpacked
	$(SYSTEMS)/tools/bin/apptainer --quiet build --sandbox $(SYSTEMS)/image $(SYSTEMS)/unpacked
	tar -C $(SYSTEMS)/unpacked -cf $@.part . && mv $@.part $@
	rm -r $(SYSTEMS)/unpacked

$(SYSTEMS)/x86_64/.made:
	rm -rf $(@D) && mkdir -p $(SYSTEMS)
	$(UNPACK) --include=linux-image-amd64,busybox-static bookworm $(@D)
	touch $@

# Debian 13 builds everything with pointer authentication.
$(SYSTEMS)/aarch64/.made:
	rm -rf $(@D) && mkdir -p $(SYSTEMS)
	$(UNPACK) --arch=arm64 --include=$(BASE_PACKAGES),linux-image-arm64,busybox-static,python3,libmpich-dev,libstdc++6 \
	    trixie $(@D)
	touch $@
