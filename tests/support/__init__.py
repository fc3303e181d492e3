"""The tests' harness. Every kind of test uses these four; the other modules each serve one subject.

paths          where the checkout, the test programs and the captures are
commands       running `nvtop-py`
processes      waiting for something, and cleaning up
requirements   skipping a test that this machine cannot run
"""
