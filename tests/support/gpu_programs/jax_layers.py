"""Dense layers under jit."""

import os
import time

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax

layer = jax.jit(lambda x: jax.nn.softmax(x @ x))
x = jax.numpy.ones((4096, 4096))
end_s = time.monotonic() + 600
while time.monotonic() < end_s:
    x = layer(x).block_until_ready()
