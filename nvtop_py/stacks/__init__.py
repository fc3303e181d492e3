"""Where ranks are in their code, and the causes that follow from that."""
