"""Makes a resumed fit of Lightning equal to an undisturbed one. This module imports Lightning.

Lightning's own checkpoint lacks the random generators, and forgets that a fit has stopped early. It
also knows the best model only by a path, while the next attempt may be in another folder or on
another host. So beside ``last.ckpt``, a checkpoint's folder has these files:

- ``random-RANK.pickle`` has the state of that rank's global generators.
- ``progress.json`` has the fields of `_Progress`.
- ``best.ckpt`` is the best file of the first ``ModelCheckpoint`` that monitors a metric. Those of
  further ones are ``best-2.ckpt`` and so on.
"""

from __future__ import annotations

import json
import os
import pickle
import random
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

LAST = "last.ckpt"
_PROGRESS = "progress.json"


class _Progress(NamedTuple):
    """The defaults stand for a checkpoint without this file."""

    metrics: Mapping[str, float] = {}
    #: The epoch that has just ended, or None in the middle of one.
    ended_epoch: int | None = None
    should_stop: bool = False
    #: The id of the trial that made the checkpoint. Under PBT, another one may go on from it.
    trial: int | None = None

    @classmethod
    def of(cls, folder: Path) -> _Progress:
        file = folder / _PROGRESS
        return cls(**json.loads(file.read_text())) if file.exists() else cls()


def save(
    trainer: pl.Trainer, metrics: Mapping[str, float], trial: int | None, folder: Path
) -> None:
    """Write this rank's files of a checkpoint. It is a collective."""
    trainer.save_checkpoint(folder / LAST, weights_only=False)
    if _owns_generators():
        device = trainer.strategy.root_device
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        states = random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu
        _generators_file(trainer, folder).write_bytes(pickle.dumps(states))
    if trainer.is_global_zero:
        # A timer stops a resumed fit by itself, unless ``max_time`` has been raised.
        left = [one.time_remaining() for one in trainer.callbacks if isinstance(one, Timer)]
        should_stop = bool(trainer.should_stop) and all(t is None or t > 0 for t in left)
        ended_epoch = trainer.current_epoch if trainer.is_last_batch else None
        progress = _Progress(metrics, ended_epoch, should_stop, trial)
        (folder / _PROGRESS).write_text(json.dumps(progress._asdict()))
    for name, callback in _monitoring(trainer):
        if trainer.is_global_zero and os.path.isfile(callback.best_model_path):
            (folder / name).symlink_to(os.path.abspath(callback.best_model_path))


def restore_callbacks(
    trainer: pl.Trainer, folder: Path, checkpoint: dict[str, Any], trial: int | None
) -> None:
    """Mend the callbacks' states in ``checkpoint`` before they are loaded. It is a collective."""
    progress = _Progress.of(folder)
    trainer.should_stop = progress.should_stop
    is_own = progress.trial == trial
    for name, callback in _monitoring(trainer):
        state = checkpoint["callbacks"].get(callback.state_key)
        if state is None or not (folder / name).exists():
            continue
        state["dirpath"] = callback.dirpath  # Otherwise Lightning drops the scores.
        old = state["best_model_path"]
        new = _put_back(folder / name, old, callback, is_own) if trainer.is_global_zero else None
        state["best_model_path"] = new = trainer.strategy.broadcast(new)
        scores = state["best_k_models"]
        if not is_own:  # Lightning would overwrite and delete the other trial's files.
            scores, state["last_model_path"] = {old: state["best_model_score"]}, ""
        state["best_k_models"] = {new if path == old else path: s for path, s in scores.items()}
        if state["kth_best_model_path"] == old:
            state["kth_best_model_path"] = new


def restore_loop(trainer: pl.Trainer, folder: Path, has_stateful_loader: bool) -> None:
    """Before the first resumed batch, do what the undisturbed fit did after its checkpoint."""
    restore_values(trainer, folder)
    if (ended := _Progress.of(folder).ended_epoch) is None:
        return
    # Lightning steps a ReduceLROnPlateau after the last hook of an epoch, so after the save. A
    # scheduler's ``frequency`` goes by the number of that epoch.
    loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_progress.current
    present, epochs.completed = epochs.completed, ended
    loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    epochs.completed = present
    if not has_stateful_loader and not loop.restarting:
        # This makes Lightning begin the loader anew, which draws from the restored generators.
        loop.on_iteration_done()


def restore_values(trainer: pl.Trainer, folder: Path) -> None:
    """Bring back the metrics, and the random generators of the rank that had this index, if any."""
    metrics = _Progress.of(folder).metrics
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    if _owns_generators() and (file := _generators_file(trainer, folder)).exists():
        of_python, of_numpy, of_torch, on_gpu = pickle.loads(file.read_bytes())
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
        if on_gpu is not None and (device := trainer.strategy.root_device).type == "cuda":
            torch.cuda.set_rng_state(on_gpu, device)


def leave_ended_epoch(trainer: pl.Trainer) -> None:
    """Go on from an epoch's last checkpoint with the next epoch, also under ``max_steps``.

    Lightning would enter the ended epoch again, train on one more batch, and count it twice.
    """
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    has_ended = epochs.current.processed > epochs.current.completed
    # A loader without a length has an infinite number of batches.
    is_through = batches.is_last_batch or batches.current.ready >= trainer.num_training_batches
    if loop.restarting and has_ended and is_through:
        epochs.increment_completed()
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()


def is_validation_next(trainer: pl.Trainer) -> bool:
    """Whether Lightning validates after the batch that has just ended."""
    loop = trainer.fit_loop
    assert loop._data_fetcher is not None
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def _owns_generators() -> bool:
    """On any other thread, the global generators also serve the worker's other tasks."""
    return threading.current_thread() is threading.main_thread()


def _generators_file(trainer: pl.Trainer, folder: Path) -> Path:
    return folder / f"random-{trainer.global_rank}.pickle"


def _monitoring(trainer: pl.Trainer) -> Iterator[tuple[str, ModelCheckpoint]]:
    """Each callback that keeps a best model, with the name of that in a checkpoint."""
    callbacks = trainer.checkpoint_callbacks
    found = [one for one in callbacks if isinstance(one, ModelCheckpoint) and one.monitor]
    for number, callback in enumerate(found, 1):
        yield ("best.ckpt" if number == 1 else f"best-{number}.ckpt"), callback


def _put_back(file: Path, old: str, callback: ModelCheckpoint, is_own: bool) -> str:
    """Copy the best model, which was at ``old``, into the callback's folder. Return its path."""
    new = Path(callback.dirpath or "", Path(old).name)
    if new.exists() and not (is_own and new == Path(old)):  # That file is another run's.
        new = new.with_stem(f"{new.stem}-{os.urandom(4).hex()}")
    new.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, new)
    return str(new)
