"""A network in JAX. usage: with_jax.py STORY UNIX_TIME_TO_END

`serves`: it answers requests from a socket, which come half as often in the second half.
`slows`: MPI ranks average their gradients, and from halfway each step searches all earlier losses.
"""

import socket
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

STORY, END_S = sys.argv[1], float(sys.argv[2])
GPU = jax.default_backend() == "gpu"
WIDTH, ROWS, TYPE = (8192, 8192, jnp.bfloat16) if GPU else (256, 2048, jnp.float32)
weights = jax.random.normal(jax.random.key(0), (WIDTH, WIDTH), TYPE) / WIDTH**0.5
inputs = jax.random.normal(jax.random.key(1), (ROWS, WIDTH), TYPE)


def loss_of(weights, inputs):
    for _ in range(24 if GPU else 4):
        inputs = jnp.tanh(inputs @ weights)
    return jnp.square(inputs).mean()


def send_requests(connection, gap_s):
    halfway_s = (time.time() + END_S) / 2
    while time.time() < END_S:
        connection.send(b"?")
        time.sleep(gap_s * (1 if time.time() < halfway_s else 2))
    connection.close()


def serve():
    answer = jax.jit(loss_of)
    for _ in range(3):
        before_s = time.time()
        answer(weights, inputs).block_until_ready()
    ours, theirs = socket.socketpair()
    threading.Thread(target=send_requests, args=(theirs, 1.2 * (time.time() - before_s))).start()
    while ours.recv(1):
        answer(weights, inputs).block_until_ready()
        print("step", flush=True)


def find_best(losses, seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        min(losses)


def train(weights):
    from mpi4py import MPI

    world, gradient_of, losses, extra_s = MPI.COMM_WORLD, jax.jit(jax.value_and_grad(loss_of)), [], 0
    gradient_of(weights, inputs)
    began_s = time.time()
    while world.bcast(time.time() < END_S):
        loss, gradient = gradient_of(weights, inputs)
        summed = np.array(gradient)
        world.Allreduce(MPI.IN_PLACE, summed)
        weights -= 1e-3 * summed
        losses.append(float(loss))
        if time.time() > began_s + 0.45 * (END_S - began_s):
            extra_s = extra_s or 0.3 * (time.time() - began_s) / len(losses)
            find_best(losses, extra_s)
        if world.rank == 0:
            print("step", flush=True)


serve() if STORY == "serves" else train(weights)
