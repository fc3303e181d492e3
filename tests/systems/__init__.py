"""Tests in emulated machines and old images. `make test-systems` runs them, and `make test` does not."""
