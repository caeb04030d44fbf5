"""Hugging Face's ``Trainer`` in a gang or a trial."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

from dask_gang._errors import GangError
from dask_gang._gangs.worker.fits import ReportedFit, find_reportee
from dask_gang._gangs.worker.rank import Rank

try:
    import torch
    from accelerate.utils import gather_object
    from filelock import FileLock
    from transformers import TrainerCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput
except ImportError as error:
    raise ImportError(
        "dask_gang.transformers needs Transformers: pip install 'dask-gang[transformers]'"
    ) from error

__all__ = ["train"]


def train(trainer: Any, *, to: Any = None, **options: Any) -> Any:
    """Call ``trainer.train(**options)``, report what it logs and saves, and resume from that.

    A checkpoint is a `Folder` with the trainer's own files. Under plain Python nothing is changed.

    Parameters
    ----------
    trainer
        A ``transformers.Trainer``, or one of a subclass.
    to
        A rank or a trial. By default `current_rank`.

    Notes
    -----
    What the trainer logs, evaluates and saves at one step is one report. A preempted job saves
    after its present step, and gives way. With ``save_only_model`` a checkpoint lacks the
    optimiser, so resuming from it raises. If a function has several fits, a checkpoint resumes the
    one that made it, and those before it run again.

    Without a shared ``output_dir``, take ``job.best_checkpoint`` in place of
    ``load_best_model_at_end``. While another training is using that folder, this one saves in a new
    subfolder ``run-*`` of it.

    The loss has the scale that it has on one process. A bare ``trainer.train()``, under any
    launcher, multiplies it by the number of ranks if the model ignores ``num_items_in_batch``.
    """
    if (to := find_reportee(to)) is None:
        return trainer.train(**options)
    if isinstance(to, Rank) and trainer.args.world_size != to.size:
        raise GangError(
            f"this trainer is for {trainer.args.world_size} of {to.size} ranks. Make its "
            "TrainingArguments in the rank, and inside torch_group() if you use that."
        )
    fit = ReportedFit(to)
    if fit.start is not None:
        if trainer.args.save_only_model:
            raise GangError("cannot resume: with save_only_model, checkpoints lack the optimiser")
        options["resume_from_checkpoint"] = os.fspath(fit.start)
    if trainer.args.world_size > 1:
        _keep_scale_of_loss(trainer)
    trainer.add_callback(reporter := _Reporter(fit, trainer.accelerator))
    try:
        with _own_output_dir(trainer.args):
            return trainer.train(**options)
    except _NothingLeft:
        return TrainOutput(trainer.state.global_step, math.nan, {})
    finally:
        trainer.remove_callback(reporter)


def _keep_scale_of_loss(trainer: Any) -> None:
    """Make the ranks' mean loss that of one process, for the rest of the trainer's life.

    The trainer gives a model the count of all ranks' labels, and multiplies the loss by the number
    of ranks. That is wrong for the many models that ignore the count, such as BERT's classifiers.
    Dividing the count instead is right for both kinds.
    """
    plain = trainer.compute_loss

    @wraps(plain)
    def compute_loss(*args: Any, **options: Any) -> Any:
        count = options.get("num_items_in_batch")
        if count is None or not trainer.args.average_tokens_across_devices:
            return plain(*args, **options)
        replicas = trainer.accelerator.num_processes // trainer.get_tp_size()
        trainer.args.average_tokens_across_devices = False
        try:
            return plain(*args, **{**options, "num_items_in_batch": count / replicas})
        finally:
            trainer.args.average_tokens_across_devices = True

    trainer.compute_loss = compute_loss


@contextmanager
def _own_output_dir(args: Any) -> Iterator[None]:
    """Save into a new subfolder if another training is using ``output_dir``.

    Trials that saved into one folder at the same time would report each other's weights.
    """
    given, subfolder = args.output_dir, None
    with ExitStack() as stack:
        if args.process_index == 0:
            try:
                stack.enter_context(FileLock(Path(given, ".dask-gang-lock"), timeout=0))
            except (OSError, NotImplementedError):  # The lock is taken, or locks do not work here.
                subfolder = f"run-{os.urandom(6).hex()}"
        if subfolder := gather_object([subfolder])[0]:
            args.output_dir = os.path.join(given, subfolder)
            stack.callback(setattr, args, "output_dir", given)
        yield


class _NothingLeft(Exception):
    """Ends a fit that resumes at ``max_steps``, where the trainer would take one step too many."""


class _Reporter(TrainerCallback):
    """Makes one report of what the trainer logs, evaluates and saves at one step."""

    def __init__(self, fit: ReportedFit, accelerator: Any) -> None:
        self._fit, self._accelerator = fit, accelerator
        self._metrics: dict[str, Any] = {}
        self._step = -1

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._fit.start and state.global_step >= state.max_steps and state.epoch % 1:
            raise _NothingLeft

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if isinstance(self._fit.to, Rank):
            # The ranks hear of a preemption at different times, and have to save at one step.
            heard = torch.tensor(float(self._fit.to.preempted), device=args.device)
            control.should_save |= bool(self._accelerator.reduce(heard, "sum"))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        is_new = state.global_step != self._step  # The summary at the end is no further step.
        self._note(state, logs)
        if is_new and not control.should_evaluate and not control.should_save:
            self._fit.report(self._metrics)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_save:
            self._fit.report(self._metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note(state, {})
        source = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}").absolute()
        self._fit.report(self._metrics, partial(self._link_files, source, args.process_index))

    def _note(self, state: Any, logs: dict[str, Any]) -> None:
        earlier = self._metrics if state.global_step == self._step else {}
        self._step = state.global_step
        self._metrics = {**earlier, "step": state.global_step, "epoch": state.epoch, **logs}

    def _link_files(self, source: Path, index: int, folder: Path) -> None:
        """Link this rank's share of the checkpoint's files into ``folder``.

        Ranks may or may not share their ``output_dir``, and each file should be sent only once.
        """
        self._accelerator.wait_for_everyone()
        names = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
        listings = gather_object([names])
        # Another host may have an older file of that name, from a rank of an earlier attempt.
        owners = {f"rng_state_{rank}.pth": rank for rank in range(len(listings))}
        for rank, listing in enumerate(listings):
            owners = {**dict.fromkeys(listing, rank), **owners}
        for name in names:
            if owners[name] == index:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(source / name)
