"""Makes a resumed fit of Lightning equal to an undisturbed one. This module imports Lightning.

Lightning's own checkpoint lacks the random generators, and forgets that a fit has stopped early. It
also knows the best model only by a path, while the next attempt may be in another folder or on
another host. So beside ``last.ckpt``, a checkpoint's folder has these files:

- ``random-RANK.pickle`` has the state of that rank's global generators.
- ``epoch.json`` marks the end of an epoch, and has its metrics.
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
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

LAST = "last.ckpt"
_EPOCH = "epoch.json"


def save(trainer: pl.Trainer, metrics: Mapping[str, float], folder: Path) -> None:
    """Write this rank's files of a checkpoint. It is a collective."""
    trainer.save_checkpoint(folder / LAST, weights_only=False)
    if _owns_generators():
        device = trainer.strategy.root_device
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        states = random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu
        _generators_file(trainer, folder).write_bytes(pickle.dumps(states))
    if trainer.is_global_zero and trainer.is_last_batch:
        (folder / _EPOCH).write_text(json.dumps(metrics))
    for name, callback in _monitoring(trainer):
        if trainer.is_global_zero and os.path.isfile(callback.best_model_path):
            (folder / name).symlink_to(os.path.abspath(callback.best_model_path))


def restore_callbacks(trainer: pl.Trainer, folder: Path, checkpoint: dict[str, Any]) -> None:
    """Mend the callbacks' states in ``checkpoint`` before they are loaded. It is a collective."""
    states = checkpoint["callbacks"]
    for name, callback in _monitoring(trainer):
        if (state := states.get(callback.state_key)) is None:
            continue
        state["dirpath"] = callback.dirpath  # Otherwise Lightning drops the scores.
        if (folder / name).exists():
            old = state["best_model_path"]
            new = _put_back(folder / name, old, callback) if trainer.is_global_zero else None
            state["best_model_path"] = new = trainer.strategy.broadcast(new)
            scores = state["best_k_models"].items()
            state["best_k_models"] = {new if path == old else path: s for path, s in scores}
            if state["kth_best_model_path"] == old:
                state["kth_best_model_path"] = new
    for stopper in trainer.early_stopping_callbacks:
        state = states.get(stopper.state_key)
        if state is not None and state["stopping_reason"]:
            trainer.should_stop = True


def restore_loop(trainer: pl.Trainer, folder: Path, has_stateful_loader: bool) -> None:
    """Before the first resumed batch, do what the undisturbed fit did after its checkpoint."""
    if (folder / _EPOCH).exists():
        # Lightning steps a ReduceLROnPlateau after the last hook of an epoch, so after the save.
        metrics = json.loads((folder / _EPOCH).read_text())
        trainer.callback_metrics.update({k: torch.tensor(v) for k, v in metrics.items()})
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        if not has_stateful_loader and not trainer.fit_loop.restarting:
            # This makes Lightning begin the loader anew, which draws from the restored generators.
            trainer.fit_loop.on_iteration_done()
    _restore_generators(trainer, folder)


def _restore_generators(trainer: pl.Trainer, folder: Path) -> None:
    """Go on with the random numbers of the rank that had this index, if there was one."""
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
    if loop.restarting and has_ended and batches.current.ready >= trainer.num_training_batches:
        epochs.increment_completed()
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()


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


def _put_back(file: Path, old: str, callback: ModelCheckpoint) -> str:
    """Copy the best model, which was at ``old``, into the callback's folder. Return its path."""
    new = Path(callback.dirpath or "", Path(old).name)
    if new != Path(old) and new.exists():  # That file is another run's.
        new = new.with_stem(f"{new.stem}-{os.urandom(4).hex()}")
    new.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, new)
    return str(new)
