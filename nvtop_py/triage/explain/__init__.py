"""`nvtop-py explain`: readers and rules for the pasted output of other tools."""
