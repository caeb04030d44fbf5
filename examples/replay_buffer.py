"""Q-learning with a replay buffer: simulators on the cluster, and a learner in JAX on the client.

JAX returns an update's arrays before it has computed them. So the loop takes in episodes for as
long as `is_ready` says that the update is under way, and then `broadcast` gives the new table to
every simulator, before its next episode. A simulator that is rebuilt gets the latest one too.

    pip install . jax
    python examples/replay_buffer.py
"""

import itertools
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
from distributed import Client, LocalCluster

from dask_gang import Pool, actor_index, is_ready

SIDE = 5  # The agent walks on a grid, from one corner to the opposite one.
MOVES = [(0, -1), (-1, 0), (0, 1), (1, 0)]
START, GOAL = 0, SIDE * SIDE - 1
MAX_STEPS = 50
UPDATES, BATCH, SWEEPS = 30, 512, 200


class Simulator:
    """Lives on a worker, and keeps its table and its random numbers from call to call."""

    def __init__(self):
        self.random = np.random.default_rng(actor_index())

    def load(self, table):
        self.table = table

    def play(self, exploration):
        """One episode, as a list of (state, move, next state)."""
        state, episode = START, []
        while state != GOAL and len(episode) < MAX_STEPS:
            best = np.flatnonzero(self.table[state] == self.table[state].max())
            explores = self.random.random() < exploration
            move = int(self.random.choice(len(MOVES) if explores else best))
            row, column = np.clip(np.add(divmod(state, SIDE), MOVES[move]), 0, SIDE - 1)
            episode.append((state, move, after := int(row * SIDE + column)))
            state = after
        return episode


@jax.jit
def update(table, batch):
    """Every step costs 1, so a value is minus the number of steps that remain."""
    state, move, after = batch.T

    def sweep(_, table):
        rest = jnp.where(after == GOAL, 0, table[after].max(axis=1))
        return table.at[state, move].set(jnp.maximum(rest - 1, -MAX_STEPS))

    return jax.lax.fori_loop(0, SWEEPS, sweep, table)


def score(pool):
    """The mean length of an episode, without exploration."""
    return np.mean([len(episode) for episode in pool.map("play", [0] * 20)])


def learn(pool):
    random, buffer = np.random.default_rng(0), deque(maxlen=5_000)
    table = jnp.zeros((SIDE * SIDE, len(MOVES)))
    pool.broadcast("load", np.asarray(table))
    before, updates = score(pool), 0
    for episode in pool.imap_unordered("play", itertools.repeat(0.3)):
        buffer.extend(episode)
        if is_ready(table):
            pool.broadcast("load", np.asarray(table))
            if (updates := updates + 1) > UPDATES:
                break
            table = update(table, random.choice(np.array(buffer), BATCH))
    return before, score(pool)


def main():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster),
        Pool(Simulator, per_worker=2) as pool,
    ):
        before, after = learn(pool)
    print(f"Steps to the goal: {before:.1f} before training, {after:.1f} after.")
    print(f"The shortest path has {2 * (SIDE - 1)}.")


if __name__ == "__main__":
    main()
