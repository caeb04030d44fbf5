"""Neither XGBoost nor LightGBM saves its random generators, so each round gets seeds of its own."""

from __future__ import annotations

from random import Random


def seed_of_round(seed: int, done: int) -> int:
    """The seed of the round that follows ``done`` rounds. The first round has the user's own.

    A sum would make the fits of neighbouring seeds share their samples. LightGBM adds to its seeds,
    so they stay well below the limit of a C ``int``.
    """
    return Random(f"{seed}/{done}").getrandbits(30) if done else seed
