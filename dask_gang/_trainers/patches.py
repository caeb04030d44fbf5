"""Applies a trainer's patches. If its release lacks a needed name, fits in a gang are refused."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, cast

from distributed import Client

from dask_gang._dask.patches import Name, Wrapper, patched
from dask_gang._errors import GangError
from dask_gang._runtime.scope import Block, current_block

#: ``joining(client, data)`` enters the block of the gang that ``data`` comes from, if there is one.
Joining = Callable[[Client | None, object], AbstractContextManager[object]]
#: The threads that a block's gang has of each worker, if it has only a share.
ThreadsOf = Callable[[Block], int | None]


@dataclass
class Trainer:
    title: str
    module: str
    #: The private names that the patches wrap or recognise.
    needs: Sequence[Name]
    #: Public functions, one of which every fit calls.
    entries: Sequence[Name]
    is_patched: bool = False

    def lacks_patches(self) -> bool:
        """Whether the user has imported the trainer, and `patching` is not in force."""
        if self.is_patched or self.module not in sys.modules:
            return False
        # If the module has neither set of names, another thread is still importing it.
        return all(map(self._has, self.needs)) or all(map(self._has, self.entries))

    @contextmanager
    def patching(self, wrappers: dict[Name, Wrapper], joining: Joining) -> Iterator[None]:
        missing = next((name for name in self.needs if not self._has(name)), None)

        def refuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            assert missing is not None
            with joining(_default_client(), [*args, *kwargs.values()]):
                if current_block.get().gang is not None:
                    version = sys.modules[self.module.partition(".")[0]].__version__
                    raise GangError(
                        f"Training in a gang does not work with {self.title} {version}, which has "
                        f"no {missing.title}. Upgrade dask-gang, or use an earlier {self.title}."
                    )
            return original(*args, **kwargs)

        with ExitStack() as stack:
            chosen = wrappers if missing is None else dict.fromkeys(self.entries, refuse)
            for name, wrapper in chosen.items():
                stack.enter_context(patched(None, {name: wrapper}, on=self._holder(name)))
            self.is_patched = True
            stack.callback(setattr, self, "is_patched", False)
            yield

    def _holder(self, name: Name) -> object:
        """The module or class that has ``name``.

        This reads ``sys.modules``, since an import would wait for any thread that is importing it.
        """
        module, _, inside = name.holder.partition(":")
        return attrgetter(inside)(sys.modules[module]) if inside else sys.modules[module]

    def _has(self, name: Name) -> bool:
        try:
            return hasattr(self._holder(name), name.attribute)
        except AttributeError:
            return False


def _default_client() -> Client | None:
    try:
        return cast("Client", Client.current())
    except ValueError:
        return None
