"""Q-learning with a replay buffer: one coroutine fills it from simulators while another trains.

Neither polls. The simulators are a `Pool`, and the learner's updates are Dask tasks. Experience
passes through the client, where the buffer is. The learner's table stays on the cluster: `ready`
says when an update has finished, and the simulators read the table from the worker that has it.

    python examples/replay_buffer.py
"""

import asyncio
import itertools
import random
from collections import deque

from distributed import Client, LocalCluster

from dask_gang import Pool, ready

SIDE = 5  # The agent walks on a grid, from one corner to the opposite one.
MOVES = [(0, -1), (-1, 0), (0, 1), (1, 0)]
START, GOAL = (0, 0), (SIDE - 1, SIDE - 1)
MAX_STEPS = 50
UPDATES, BATCH = 60, 256


class Simulator:
    """Lives on a worker, and keeps its random numbers from call to call."""

    def __init__(self):
        self.random = random.Random()

    def play(self, table, exploration=0.3):
        """One episode, as a list of (state, move, next state)."""
        state, episode = START, []
        while state != GOAL and len(episode) < MAX_STEPS:
            values = table[state]
            best = [move for move, value in enumerate(values) if value == max(values)]
            move = self.random.choice(range(4) if self.random.random() < exploration else best)
            after = tuple(
                min(max(a + b, 0), SIDE - 1) for a, b in zip(state, MOVES[move], strict=True)
            )
            episode.append((state, move, after))
            state = after
        return episode


def new_table():
    return {state: [0.0] * 4 for state in itertools.product(range(SIDE), repeat=2)}


def update(table, batch):
    """Every step costs 1, so a value is minus the number of steps that remain."""
    table = {state: list(values) for state, values in table.items()}
    for state, move, after in batch:
        table[state][move] = -1 + (0 if after == GOAL else max(table[after]))
    return table


class Agent:
    def __init__(self, client, pool):
        self.client = client
        self.pool = pool
        self.table = client.submit(new_table)  # A future, always of a finished update.
        self.buffer = deque(maxlen=5_000)
        self.fresh = asyncio.Event()

    async def fill(self):
        latest_tables = (self.table for _ in itertools.count())
        async for episode in self.pool.imap_unordered("play", latest_tables):
            self.buffer.extend(episode)
            self.fresh.set()

    async def train(self):
        for _ in range(UPDATES):
            await self.fresh.wait()
            self.fresh.clear()
            batch = random.choices(self.buffer, k=BATCH)
            self.table = await ready(self.client.submit(update, self.table, batch))

    async def score(self):
        """The mean length of an episode, without exploration."""
        games = [self.pool.submit("play", self.table, exploration=0) for _ in range(20)]
        return sum(map(len, await asyncio.gather(*games))) / len(games)


async def learn(client):
    async with Pool(Simulator, client=client) as pool:
        agent = Agent(client, pool)
        before = await agent.score()
        # Filling never ends by itself, so the first to finish is the training, or a failure.
        both = [asyncio.create_task(agent.fill()), asyncio.create_task(agent.train())]
        done, pending = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()
        return before, await agent.score()


def main():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        before, after = asyncio.run(learn(client))
    print(f"Steps to the goal: {before:.1f} before training, {after:.1f} after.")
    print(f"The shortest path has {2 * (SIDE - 1)}.")


if __name__ == "__main__":
    main()
