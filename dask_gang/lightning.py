"""PyTorch Lightning in a gang or a trial."""

from __future__ import annotations

import os
import re
import signal
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from dask_gang import _arguments
from dask_gang._data.batches.public import Batches, Epoch
from dask_gang._errors import GangError
from dask_gang._gangs.worker.fits import ReportedFit, find_reportee
from dask_gang._gangs.worker.rank import Rank

try:
    import lightning.pytorch as pl
    import torch
    from lightning.pytorch.callbacks import Checkpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities import CombinedLoader
except ImportError as error:
    raise ImportError(
        "dask_gang.lightning needs Lightning: pip install 'dask-gang[lightning]'"
    ) from error

__all__ = ["Trainer"]

_FILE = "last.ckpt"
#: Lightning's names for DDP. The gang has started the processes, so no rank may spawn its own.
_DDP = re.compile(r"auto|ddp(_spawn|_fork|_notebook)?(_find_unused_parameters_(true|false))?")


class Trainer(pl.Trainer):
    """Lightning's ``Trainer``, which trains one model on all ranks, reports each epoch and resumes.

    A checkpoint is a `Folder` with the file ``last.ckpt``. Under plain Python nothing is changed.

    A `Batches` serves wherever Lightning takes a data loader, and gives tensors. So does
    ``batches.of(rank)``, with or without ``torch()``, for batches of its own kind. The trainer sets
    the epoch and the step, and weights each rank's loss, which must be a mean, by its rows.

    Parameters
    ----------
    to
        A rank or a trial. By default `current_rank`.
    checkpoint_every
        Also report and checkpoint after every so many steps of the optimiser. It needs `Batches`,
        with which a fit goes on in the middle of an epoch, on a gang of any size.
    **options
        Lightning's own. On several ranks, ``devices`` and ``num_nodes`` are those of the gang.

    Notes
    -----
    Hosts may have unequal numbers of ranks. A report has ``epoch``, ``step`` and all that the
    module has logged. With a loader other than `Batches`, a preempted job gives way at the end of
    an epoch, or repeats it if the grace ends first. If a function has several fits, a checkpoint
    resumes the one that made it, and those before it run again.

    Lightning's own ``Trainer`` works with the ``strategy``, ``devices`` and ``num_nodes`` that it
    would need under torchrun, and does not report. Where it would train a model on each rank alone,
    its ``fit`` raises, and so do ``Fabric.setup`` and ``setup_module``.
    """

    def __init__(
        self, *, to: Any = None, checkpoint_every: int | None = None, **options: Any
    ) -> None:
        if checkpoint_every is not None:
            _arguments.whole_number(checkpoint_every, "checkpoint_every", minimum=1)
        self._checkpoint_every = checkpoint_every
        self._to = find_reportee(to)
        size = self._to.size if isinstance(self._to, Rank) else 1
        if size > 1:
            options["devices"] = int(os.environ["LOCAL_WORLD_SIZE"])
            options["num_nodes"] = int(os.environ["GROUP_WORLD_SIZE"])
            options["strategy"] = _for_gang(options.get("strategy", "auto"))
        elif self._to is not None:
            options.setdefault("devices", 1)  # Lightning cannot start processes from a worker.
        super().__init__(**options)
        if size > 1 and self.world_size != size:
            raise GangError(f"this strategy would train a model on each of the {size} ranks alone")
        # Each data loader passes here, be it an argument or from a module or a data module.
        strategy: Any = self.strategy
        strategy.process_dataloader = partial(_as_loader, self, strategy.process_dataloader)

    def fit(self, *args: Any, ckpt_path: Any = None, **kwargs: Any) -> None:
        """As in Lightning. The job's or trial's own checkpoint comes before ``ckpt_path``."""
        if self._to is None:
            super().fit(*args, ckpt_path=ckpt_path, **kwargs)
            return
        fit = ReportedFit(self._to)
        if fit.start is not None:
            # The file is this run's own, so is trusted, and its hyperparameters may be any object.
            ckpt_path, kwargs["weights_only"] = fit.start / _FILE, False
        self.callbacks.append(reporter := _Reporter(fit, self._checkpoint_every))
        try:
            super().fit(*args, ckpt_path=ckpt_path, **kwargs)
        finally:
            self.callbacks.remove(reporter)


def _as_loader(trainer: Trainer, original: Any, loader: Any) -> Any:
    if isinstance(loader, Batches):
        if trainer.world_size > 1 and not isinstance(trainer._to, Rank):
            raise GangError("Batches needs one rank of a gang for each of Lightning's processes")
        doubles = trainer.precision == "64-true"
        loader = loader.of(trainer._to).torch(torch.float64 if doubles else None)
    return _Loader(trainer, loader) if isinstance(loader, Epoch) else original(loader)


class _Loader:
    """A data loader over `Batches` that starts at the epoch and step of Lightning's counters.

    Those counters are in every checkpoint, so the loader has no state of its own.
    """

    def __init__(self, trainer: Trainer, epoch: Epoch) -> None:
        self._trainer, self._epoch, self._trains = trainer, epoch, trainer.training

    def __len__(self) -> int:
        return len(self._epoch._batches)

    def __iter__(self) -> Iterator[Any]:
        # Lightning calls iter() before it sets its counters, so the first batch reads them.
        if self._trains:
            done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
            yield from self._epoch._at(self._trainer.current_epoch, done % len(self))
        else:
            yield from self._epoch._at(0, 0)

    def weight(self, index: int) -> float:
        return self._epoch._batches.weight(self._trainer._to, index % len(self))

    # With these two, Lightning knows that the loader can go on in the middle of an epoch.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _for_gang(strategy: Any) -> Any:
    """Make plain DDP fit any hosts. Other strategies stay as they are."""
    if isinstance(strategy, str) and _DDP.fullmatch(strategy):
        strategy = DDPStrategy(find_unused_parameters=strategy.endswith("_true"))
    if type(strategy) is DDPStrategy and strategy.cluster_environment is None:
        strategy.__class__ = _GangDDP  # A strategy does not give its options back, for a copy.
        strategy.cluster_environment = _AnyHosts()
    return strategy


def _loaders(trainer: pl.Trainer) -> list[Any]:
    """The data loaders for training, of which there may be a list or a dict."""
    return list(CombinedLoader(trainer.train_dataloader).flattened)


def _leave_ended_epoch(trainer: pl.Trainer) -> None:
    """Go on from an epoch's last checkpoint with the next epoch, also under ``max_steps``.

    Lightning would enter the ended epoch again, train on one more batch, and count it twice.
    """
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    has_ended = epochs.current.processed > epochs.current.completed
    if loop.restarting and has_ended and batches.current.ready >= trainer.num_training_batches:
        epochs.increment_completed()
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()


class _AnyHosts(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Skip the check that nodes times devices is the world's size: hosts may be unequal."""


class _GangDDP(DDPStrategy):
    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}


class _Reporter(Checkpoint):
    """Reports and checkpoints a fit.

    It is a ``Checkpoint`` because Lightning runs those last, after an epoch's metrics are logged.
    """

    def __init__(self, fit: ReportedFit, every: int | None) -> None:
        self._fit, self._every = fit, every
        self._weight = 1.0
        self._step_before = 0

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._every and not all(isinstance(each, _Loader) for each in _loaders(trainer)):
            raise ValueError(
                "checkpoint_every needs dask_gang.Batches as the data loader. Another one would "
                "start its epoch again after a restart, and give some rows twice."
            )
        _leave_ended_epoch(trainer)
        # After SIGTERM Lightning exits without a checkpoint, while a preempted job is to give way
        # at its next one. Lightning puts the earlier handler back when the fit ends.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and isinstance(self._fit.to, Rank):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_train_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, index: int
    ) -> None:
        first, *others = _loaders(trainer)
        self._weight = first.weight(index) if isinstance(first, _Loader) and not others else 1.0
        self._step_before = trainer.global_step

    def on_before_backward(
        self, trainer: pl.Trainer, module: pl.LightningModule, loss: torch.Tensor
    ) -> None:
        if (weight := self._weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        # ``global_step`` stands still while gradients accumulate. A checkpoint would lose those.
        every = self._every
        is_due = every and trainer.global_step // every > self._step_before // every
        if is_due and index + 1 < trainer.num_training_batches:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._report(trainer)

    def _report(self, trainer: pl.Trainer) -> None:
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        metrics = {"epoch": trainer.current_epoch, "step": trainer.global_step, **metrics}
        self._fit.report(
            metrics, lambda folder: trainer.save_checkpoint(folder / _FILE, weights_only=False)
        )
