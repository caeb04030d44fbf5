"""PyTorch Lightning in a gang or a trial."""

from __future__ import annotations

import os
import re
import signal
import threading
from typing import Any

from dask_gang._errors import GangError
from dask_gang._gangs.worker.fits import ReportedFit, find_reportee
from dask_gang._gangs.worker.rank import Rank

try:
    import lightning.pytorch as pl
    from lightning.pytorch.callbacks import Checkpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy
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

    Parameters
    ----------
    to
        A rank or a trial. By default `current_rank`.
    **options
        Lightning's own. On several ranks, ``devices`` and ``num_nodes`` are those of the gang.
    """

    def __init__(self, *, to: Any = None, **options: Any) -> None:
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

    def fit(self, *args: Any, ckpt_path: Any = None, **kwargs: Any) -> None:
        """As in Lightning. The job's or trial's own checkpoint comes before ``ckpt_path``."""
        if self._to is None:
            super().fit(*args, ckpt_path=ckpt_path, **kwargs)
            return
        fit = ReportedFit(self._to)
        if fit.start is not None:
            # It is this run's own file, and may have any object among its hyperparameters.
            ckpt_path, kwargs["weights_only"] = fit.start / _FILE, False
        self.callbacks.append(reporter := _Reporter(fit))
        try:
            super().fit(*args, ckpt_path=ckpt_path, **kwargs)
        finally:
            self.callbacks.remove(reporter)


def _for_gang(strategy: Any) -> Any:
    """Make plain DDP fit any hosts. Other strategies stay as they are."""
    if isinstance(strategy, str) and _DDP.fullmatch(strategy):
        strategy = DDPStrategy(find_unused_parameters=strategy.endswith("_true"))
    if type(strategy) is DDPStrategy and strategy.cluster_environment is None:
        strategy.__class__ = _GangDDP  # A strategy does not give its options back, for a copy.
        strategy.cluster_environment = _AnyHosts()
    return strategy


class _AnyHosts(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Their product is not the world's size if hosts have unequal numbers of ranks."""


class _GangDDP(DDPStrategy):
    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}


class _Reporter(Checkpoint):
    """As a ``Checkpoint`` it runs last, when the module has logged all of an epoch's metrics."""

    def __init__(self, fit: ReportedFit) -> None:
        self._fit = fit

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # After SIGTERM Lightning exits without a checkpoint, while a preempted job is to give way
        # at its next one. Lightning puts the earlier handler back when the fit ends.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and isinstance(self._fit.to, Rank):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        metrics = {"epoch": trainer.current_epoch, "step": trainer.global_step, **metrics}
        self._fit.report(
            metrics, lambda folder: trainer.save_checkpoint(folder / _FILE, weights_only=False)
        )
