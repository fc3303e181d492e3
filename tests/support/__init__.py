"""The tests' harness. Every kind of test uses these four:

paths          where the checkout, the test programs and the captures are
commands       running `nvtop-py`
processes      waiting for something, and cleaning up
requirements   skipping a test that this machine cannot run

Made-up data on a fake clock, for tests/unit, comes from `simulation`, `screens` and the `*_stories`.
A `*_watch` runs a real part of the collector for tests/integration, and `standin*` are the GPU's libraries.
"""
