"""Readiness with the real JAX and PyTorch."""

import threading
from typing import NamedTuple

import pytest
import torch
from clusters import PATIENCE, python

from dask_gang import as_completed, is_ready, on_done, schedule, wait


def test_jax_arrays():
    # JAX's threads would make later forks of this process unsafe.
    source = """
        import jax, jax.numpy as jnp
        from dask_gang import is_ready, schedule, wait

        @jax.tree_util.register_pytree_node_class
        class Frozen:
            def __init__(self, w): self.w = w
            def tree_flatten(self): return (self.w,), None
            @classmethod
            def tree_unflatten(cls, _, leaves): return cls(*leaves)

        @jax.jit
        def train(x):
            return jax.lax.fori_loop(0, 400, lambda _, x: jnp.tanh(x @ x), x)

        start = jnp.ones((500, 500))
        train(start).block_until_ready()
        x = train(start)
        (item,) = schedule([lambda _: {"w": x}], ["cpu"])
        seen = [is_ready(x), is_ready({"a": [x]}), is_ready(Frozen(x)), item.done()]
        assert not x.is_ready(), "the computation is too short for this test"
        assert seen == [False] * 4, seen
        assert len(wait(x).done) == 1 and x.is_ready() and item.result(60)["w"] is x
        x.delete()
        donated = jax.jit(train, donate_argnums=0)(start)
        assert len(wait([start, donated]).done) == 2 and start.is_deleted()
        assert is_ready([x, jax.random.key(0)])
        print("ok")
    """
    with python(source) as process:
        assert process.stdout.read() == "ok\n"


class Pair(NamedTuple):
    first: object
    second: object


def test_torch_futures():
    good, bad = torch.futures.Future(), torch.futures.Future()
    chained = good.then(lambda future: future.value() + 1)
    handle = on_done(Pair(good, chained), is_ready)
    items = schedule([lambda _: chained, lambda _: bad], ["worker"])
    stream = as_completed([good, bad])
    assert not is_ready(good) and is_ready(torch.ones(2))
    assert not wait([good, bad, chained], timeout=0.01).done
    bad.set_exception(KeyError("lost"))
    threading.Thread(target=good.set_result, args=(1,)).start()
    assert [future is bad for future in stream] == [True, False]
    assert handle.result(PATIENCE) and items[0].result(PATIENCE) == 2
    with pytest.raises(KeyError, match="lost"):
        items[1].result(PATIENCE)


def test_the_classes_of_cuda_events_are_known_without_a_gpu():
    class Pending(torch.cuda.Event):
        def __new__(cls):
            return object.__new__(cls)

        def __init__(self):
            pass

        def query(self):
            return False

    assert not is_ready(Pending())
