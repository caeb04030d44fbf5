"""`TrialRunner`, which checks arguments and hands each call to an `Engine` on the event loop."""

from __future__ import annotations

import asyncio
import math
import os
import threading
import uuid
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast

from distributed import Client
from typing_extensions import Unpack

from dask_gang._archive import Archive, take
from dask_gang._arguments import Duration, duration, flag, resource_amounts, whole_number
from dask_gang._display import live
from dask_gang._display.report import Report
from dask_gang._errors import GangError
from dask_gang._runtime import clients
from dask_gang._runtime.clients import Later
from dask_gang._runtime.future import Work
from dask_gang._runtime.scope import step_aside
from dask_gang._spec import GangOptions, check_spec, shows_options
from dask_gang._values.bytecode import require_loadable
from dask_gang.trials import _progress, _views
from dask_gang.trials._best import ranked
from dask_gang.trials._engine import Engine
from dask_gang.trials._experiment import Experiment
from dask_gang.trials._optuna import OptunaSearch, check_study
from dask_gang.trials._policies import CheckedPolicy, Policy
from dask_gang.trials._records import Replayed, replay
from dask_gang.trials._search import Search, check_search
from dask_gang.trials._snapshots import snapshot
from dask_gang.trials._storage.checkpoints import check_reaches, journal_at, mark, store_of
from dask_gang.trials._trainable import Objective, check_trainable, lacks_checkpoints, name_of
from dask_gang.trials._trial import Settings, Shape, Trial, TrialState

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


class TrialRunner:
    """Runs trials of a trainable, each on workers that are reserved for it.

    With an asynchronous client, await `start_trial`, `pause_trial`, `stop_trial`, `step`, `run`
    and `close`.

    Parameters
    ----------
    trainable : function or subclass of Trainable
        A function gets a configuration and, if it takes one, a `TrialHandle`. What it returns, a
        number or a dict, is its last result.
    metric : str
        The key of the results that trials are compared by.
    mode : {"min", "max"}
        Whether a lower or a higher metric is better.
    max_steps : int, optional
        A trial ends after this many steps.
    policy : Policy, optional
        Stops or pauses trials by their results, such as `ASHA`.
    search : iterable of dict, or OptunaSearch, optional
        Gives configurations, as they are needed.
    num_trials : int, optional
        The most configurations to take from ``search``.
    workers_per_trial : int
    reuse_actors : bool
        Whether the next trial on the same workers gets `Trainable.reset` in place of ``setup``.
        Without it, each trial gets a new gang, and so new processes.
    max_resource_requests : int, optional
        How many waiting trials ask for workers at a time. The default is 1 with an `OptunaSearch`,
        and otherwise the setting ``gang.trials.max-resource-requests``.
    checkpoint_every : int, optional
        Save each trial after every this many steps.
    max_failures : int
        How often a trial may restart from its last checkpoint after an error or a lost worker.
    time_budget : float, str or timedelta, optional
        After running for this long, restores included, stop all trials and start no more.
    keep_best : int
        How many of the best ended trials keep their `Trial.checkpoint`.
    best_of : {"all", "finished"}
        With "finished", a trial that was stopped early or is still running is never the best.
    max_concurrent : int, optional
        The most trials that run at a time.
    path : str or os.PathLike, optional
        A folder on this machine for the journal and the checkpoints, which `restore` reads.
        A ``file://`` URL names a folder that the workers reach too, and they then use it directly.
    checkpoint_path : str, optional
        A URL such as ``s3://bucket/tuning``, below which the workers keep the checkpoints instead.
    storage_options : dict, optional
        For the URL's fsspec file system. They are stored nowhere.
    client : distributed.Client, optional
    **options
        The [options](options.md) of each trial's gang.

    Notes
    -----
    A runner also works inside a task, and inside a gang, whose members it then shares out. A
    trial's function or instance runs on the first of its workers. With ``isolation="process"``, the
    methods of a class run on the main thread, but a function does not, so it cannot set signal
    handlers. In these notes, "a class" is a trainable that is a subclass of `Trainable`.

    **Results.** A nested result has flat columns, which ``metric`` can name, such as ``val/loss``.
    A tensor or array of one number counts as that number. A replayed step replaces its earlier
    result. A class is saved at its end only if it gets a place among the best. If that save fails,
    a notice says why, and the trial keeps its result without a checkpoint.

    **Configurations.** Each trial has a deep copy of its configuration, and its trainable gets a
    copy of that. Functions, classes, futures, collections and arrays of over 1 MiB stay shared. An
    object that equals only itself, such as an estimator, stays itself if it comes from a collection
    such as a list or from Optuna's choices, so do not change it while the search runs.

    **Workers.** A trial that needs more than the cluster has waits for it to grow. A gang is given
    back when no waiting trial can use it, and between trials when somebody else waits for one of
    its workers. If one of the named ``workers`` is lost, trials use the others, or wait for it.
    With Optuna, only one trial asks at a time so that suggestions use the latest results.

    ``timeout`` and ``fail_fast`` end `run`, but a wait behind the runner's own trials does not time
    out. With ``stall_timeout``, a trial fails if it makes no report for that long, set-up included,
    while nothing runs in its gang. At its ``time_limit`` it ends in ERROR whatever ``max_failures``
    says, and keeps its results and checkpoint.

    A ``preemptible`` trial gives way after its step, and resumes at no cost in ``max_failures``.
    Since a step may outlast the grace, a class is then saved after every step, unless
    ``checkpoint_every`` says otherwise. A function gives way at its next checkpoint, and a trial
    without any starts again. Any trial gives way like this before the planned end of one of its
    workers, and a class is saved then.

    **The time budget** runs from the first `run` or `step` until the runner finishes or is closed
    or interrupted, waits for workers included. When the budget ends, a step under way gets one
    second and is dropped, an Optuna sampler that is at work is waited for, and trials that you
    paused stay paused. There is no time to save then, so a class is saved after each step that
    would give it a place among the best. With ``keep_best=0`` or ``best_of="finished"`` no such
    step does, so set ``checkpoint_every`` if you may add time later.

    **Storage.** Experiments may share a ``checkpoint_path``. ``path`` itself cannot be on an object
    store, which can neither append to the journal nor lock it. A pickled `Trial` finds its
    checkpoint only with the credentials of its environment. A runner unlocks its folder when
    `run` ends, on `close` and when it is garbage-collected.
    """

    @shows_options(GangOptions)
    def __init__(
        self,
        trainable: Objective,
        *,
        metric: str,
        mode: Literal["min", "max"] = "min",
        max_steps: int | None = None,
        policy: Policy | None = None,
        search: Search | None = None,
        num_trials: int | None = None,
        workers_per_trial: int = 1,
        reuse_actors: bool = True,
        max_resource_requests: int | None = None,
        checkpoint_every: int | None = None,
        max_failures: int = 0,
        time_budget: Duration | None = None,
        keep_best: int = 1,
        best_of: Literal["all", "finished"] = "all",
        max_concurrent: int | None = None,
        path: str | os.PathLike[str] | None = None,
        checkpoint_path: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        client: Client | None = None,
        **options: Unpack[GangOptions],
    ) -> None:
        checked = _check(trainable, policy, search, client)
        size = whole_number(workers_per_trial, "workers_per_trial", minimum=1)
        spec = check_spec({**options, "size": size}, "TrialRunner")
        if "size" in options:
            raise TypeError("the size of a trial's gang is called workers_per_trial")
        # The journal keeps only the options that were given, so that a default such as the account
        # is that of whoever restores the experiment.
        stored = {*options, "isolation"} - {"resources"}
        settings = Settings(
            metric=metric,
            mode=mode,
            max_steps=max_steps,
            num_trials=num_trials,
            workers_per_trial=workers_per_trial,
            resources=resource_amounts(spec["resources"]),
            reuse_actors=reuse_actors,
            max_resource_requests=max_resource_requests,
            checkpoint_every=checkpoint_every,
            max_failures=max_failures,
            time_budget=duration(time_budget, "time_budget"),
            keep_best=keep_best,
            best_of=best_of,
            max_concurrent=max_concurrent,
            reserve={name: value for name, value in spec.items() if name in stored},
        )
        if num_trials is not None and search is None:
            raise ValueError("num_trials counts the configurations from search, so it needs one")
        _check_together(settings, trainable, checked, search)
        id, journal = uuid.uuid4().hex, None if path is None else journal_at(path)
        store = store_of(id, path, checkpoint_path, storage_options)
        first: dict[str, Any] = {"type": "experiment", "id": id, "settings": asdict(settings)}
        if isinstance(code := spec["working_dir"], Archive):
            first["settings"]["reserve"]["working_dir"] = str(code.folder)
        experiment = Experiment(
            Replayed(id, settings), journal, store, not isinstance(trainable, type)
        )
        self._attach(trainable, experiment, checked, search, client)
        if journal is not None:
            if checkpoint_path is not None:
                journal.refuse_existing()
                mark(store)
                first["checkpoint_path"] = str(store).removesuffix(id)  # `str` drops credentials.
            journal.create(first)

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Objective,
        *,
        policy: Policy | None = None,
        search: Search | None = None,
        num_trials: float | None = None,
        max_steps: int | None = None,
        time_budget: Duration | None = None,
        retry_errors: bool = False,
        checkpoint_path: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        client: Client | None = None,
    ) -> TrialRunner:
        """Open the experiment at ``path``. `run` continues it from its checkpoints.

        The journal has the other settings. Pass ``policy`` and ``search`` as they were first made:
        the policy is shown the results so far, and the search is moved past its trials so far.
        Of a grid that has changed, each configuration that is new runs once.
        Reading the results needs no cluster. Open only what you trust, as with any pickle.

        Parameters
        ----------
        num_trials, max_steps, time_budget : optional
            New limits for the whole search, which the journal keeps. Trials that the old limits
            ended go on, from their checkpoints if they have them and otherwise from step 1.
            ``math.inf`` lifts ``num_trials`` or ``time_budget``.
        retry_errors : bool
            Whether the trials in ERROR run again, and those whose checkpoint is missing or damaged
            start at step 1. Without it, such a checkpoint is a `CheckpointError` of `run`.
        checkpoint_path, storage_options : optional
            The journal has the URL but no credentials, so pass those again.

        Notes
        -----
        Ended trials come back whole, and those that you paused stay paused. With ``retry_errors``,
        a trial has ``max_failures`` anew. It goes on from its checkpoint if a lost worker or a time
        limit ended it, and otherwise from step 1. A ``working_dir`` gets a new snapshot.

        The journal has only the configurations that were drawn, so without ``search`` no more are
        run, and a notice says so. A random search is moved past as many as it gave before. That is
        a sampler which gives others each time it is read, or a generator that repeats none of the
        earlier ones.

        An Optuna study is told the trials that it lacks, and gets a second trial for one of ours
        that runs again. Its sampler is reseeded, so that it does not repeat itself. A
        ``GridSampler`` may have another grid, of which each new point runs once.
        """
        retry_errors = flag(retry_errors, "retry_errors")
        if num_trials is not None and search is None:
            raise ValueError("num_trials counts the configurations from search, so it needs one")
        given = {"num_trials": num_trials, "max_steps": max_steps, "time_budget": time_budget}
        limits: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if num_trials == math.inf:
            limits["num_trials"] = None
        checked = _check(trainable, policy, search, client)
        journal = journal_at(path)
        runner = cls.__new__(cls)
        try:
            history = replay(journal, policy)
            if folder := (reserve := history.settings.reserve or {}).get("working_dir"):
                reserve["working_dir"] = take(folder)  # Like the trainable, it may have changed.
            url = checkpoint_path or history.checkpoint_path
            store = store_of(history.id, path, url, storage_options)
            check_reaches(store, "restore()")
            of_function = not isinstance(trainable, type)
            experiment = Experiment(history, journal, store, of_function, retry_errors)
            extended = replace(history.settings, **limits)
            _check_together(extended, trainable, checked, search)
            if limits or retry_errors:
                experiment.extend(retry_errors, **limits)
            runner._attach(trainable, experiment, checked, search, client)
        except BaseException:
            journal.release()
            raise
        return runner

    def _attach(
        self,
        trainable: Objective,
        experiment: Experiment,
        policy: CheckedPolicy,
        search: Search | None,
        client: Client | None,
    ) -> None:
        self._engine = engine = Engine(trainable, experiment, policy, search)
        self._experiment = experiment
        self._client = client
        self._connecting = threading.Lock()
        weakref.finalize(self, _let_go, engine).atexit = False

    @property
    def trials(self) -> list[Trial]:
        """All trials so far, in the order of their ids."""
        return [trial.view for trial in self._states]

    @property
    def _states(self) -> list[TrialState]:
        return list(self._experiment.trials)

    @property
    def best(self) -> Trial | None:
        """The trial whose last result is best, or None. Its ``checkpoint`` is the best model.

        A trial cannot be the best if it failed, has no score, breaks a constraint or is ruled out
        by ``best_of``. Nor can one that `PBT` has just given a new configuration, until its next
        result.
        """
        return next((trial.view for trial in ranked(self._states, 1)), None)

    @property
    def finished(self) -> bool:
        """Whether only ended trials and those that you paused remain."""
        return self._engine.finished

    def add_trial(
        self,
        config: Mapping[str, Any],
        *,
        workers: int | None = None,
        resources: Mapping[str, float] | None = None,
    ) -> Trial:
        """Add a PENDING trial, and return it. This never waits, so there is nothing to await.

        ``workers`` and ``resources`` replace the runner's ``workers_per_trial`` and ``resources``
        for this trial.
        """
        settings = self._experiment.settings
        count = settings.workers_per_trial if workers is None else workers
        amounts = settings.resources if resources is None else resource_amounts(resources)
        shape = Shape.of(whole_number(count, "workers", minimum=1), amounts)
        if shape != settings.shape:
            settings.spec(shape)  # Raises if the shape conflicts with the other options.
        trial = self._experiment.add(snapshot(config, objects=True), shape)
        self._engine.soon(self._engine.changed)
        return trial.view

    def start_trial(self, trial: Trial) -> Later[None]:
        """Start or resume a trial if workers are free, or else make it SCHEDULED.

        The call waits up to a second for the workers of a trial that was just paused or stopped.
        """
        state = self._own(trial)
        return self._call(lambda: self._engine.start(state))

    def pause_trial(self, trial: Trial) -> Later[None]:
        """Make a trial PAUSED until you start it again.

        This does not wait for a step that is under way. When that ends, its result is recorded, the
        trial is saved and its workers are freed.

        If that step was its last, the trial ends when you resume it. A function that is paused
        without a checkpoint of that step replays the steps since its last one.
        """
        state = self._own(trial)
        if lack := lacks_checkpoints(self._engine.trainable):
            raise TypeError(f"cannot pause trial {trial.id}, which is {trial.status}: {lack}")
        return self._call(lambda: self._engine.pause(state))

    def stop_trial(self, trial: Trial) -> Later[None]:
        """Make a trial TERMINATED. The result of a step that is under way is dropped.

        A step that goes on for longer than ``gang.drain.grace`` is treated like a cancelled rank:
        its process is killed, or its worker restarted. The trial has a checkpoint only if it was
        saved after its last result.
        """
        state = self._own(trial)
        return self._call(lambda: self._engine.stop(state))

    def step(self) -> Later[None]:
        """Ask for workers, and start the trials that have some or else wait for one event.

        An event is a result, a save, a restore or a placement. If the runner is `finished`, there
        is none to wait for.

        Each running trial is at most one call ahead of `step`. Under `run` with no policy, budget
        or preemption, steps that keep taking less than a millisecond share a call.
        """
        return self._call(self._engine.step)

    def run(self, *, progress: bool | None = None) -> Later[None]:
        """Step until only ended trials and those that you paused remain.

        However it ends, Ctrl-C included, it gives back the workers and the journal. Calling it
        again continues unfinished trials from their last checkpoints.

        Parameters
        ----------
        progress : bool, optional
            Whether to show a live table. By default, it does in a terminal and in a notebook.

        Notes
        -----
        Outside a terminal or notebook, ``progress=True`` prints the table every 30 seconds.

        Like `step`, it raises the errors that are no trial's fault: those of a policy or a search,
        of a checkpoint that cannot be written or read, and the end of a trial's gang from outside,
        as by ``client.restart()``, ``cluster.close()``, `force_release`, an unregistered plugin or
        a lost scheduler. They cost no failure and no checkpoint. Steps under way then get one
        second to end, and ``cleanup`` gets ``gang.drain.grace``.

        A cluster closes its workers before its scheduler. A client that was given only the
        scheduler's address cannot tell that from the loss of those workers, so it counts as a
        failure of the running trials. Under a ``path`` they keep their checkpoints, and `restore`
        with ``retry_errors`` goes on from there.
        """

        async def run() -> None:
            with live.showing(display, self._report):
                await self._engine.run()

        try:
            self._connect()
            display = live.open_display(progress)
            return self._call(run)
        except (KeyboardInterrupt, SystemExit):
            self._suspend()  # The interruption may have come before `_call` could catch it.
            raise

    def close(self) -> Later[None]:
        """Give back the workers and the journal, once pauses under way have been saved.

        `run` does this itself. Running trials become SCHEDULED.
        """
        try:
            with suppress(ValueError):  # A runner that only reads results may have no client.
                self._connect()
            client = self._engine.client
            if client is not None and client.status not in ("closing", "closed"):
                return self._call(self._engine.close)
        except (KeyboardInterrupt, SystemExit):
            self._suspend()
            raise
        self._experiment.release_files()
        awaits = client is not None and clients.is_asynchronous(client)
        return cast("Later[None]", asyncio.sleep(0) if awaits else None)

    def to_dataframe(self, *, all_steps: bool = False) -> pandas.DataFrame:
        """One row for each trial with its last result, or with ``all_steps`` one for each step.

        The configuration is in the columns ``config/<key>``. This method needs pandas.
        """
        return _views.dataframe(self._states, all_steps)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each trial's metric by step, on ``ax`` or on a new figure, and return the axes.

        This method needs ``dask-gang[plot]``.
        """
        return _views.plot(self._states, self._experiment.settings, ax)

    def __enter__(self) -> TrialRunner:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> TrialRunner:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if (closing := self.close()) is not None:
            await closing

    def __repr__(self) -> str:
        report = self._report(0)
        return f"<TrialRunner of {report.heading}{f' ({report.counts})' if report.shares else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TrialRunner cannot be pickled: give it a path, and use restore")

    def _repr_html_(self) -> str:
        return self._report(_progress.FULL_HEIGHT).html()

    def _report(self, height: int) -> Report:
        name, settings = name_of(self._engine.trainable), self._experiment.settings
        return _progress.build(name, settings, self._states, self._engine.search.to_come, height)

    def _own(self, trial: Trial) -> TrialState:
        if not isinstance(trial, Trial):
            raise TypeError(f"trial must be one of runner.trials, not {trial!r}")
        if (state := TrialState.of(trial)).settings is not self._experiment.settings:
            raise ValueError(f"trial {trial.id}, which is {trial.status}, is another runner's")
        return state

    def _connect(self) -> Client:
        with self._connecting:
            if self._engine.client is None:
                client = clients.find_client(self._client)
                clients.require_pickle(client, "the results of trials")
                require_loadable(client, self._engine.trainable)
                self._engine.client = client
            return self._engine.client

    def _call(self, method: Work[None]) -> Later[None]:
        if self._engine.policy.running_on == threading.get_ident():
            raise GangError("a policy cannot start, pause or stop trials: it returns a Decision")
        client = self._connect()

        async def work(runner: TrialRunner = self) -> None:
            await method()  # `runner` keeps the runner from being garbage-collected meanwhile.

        step_aside()
        try:
            return cast("Later[None]", clients.call(client, work))
        except (KeyboardInterrupt, SystemExit):
            self._suspend()
            raise

    def _suspend(self) -> None:
        """Return once the journal is released, since the caller may restore the experiment next."""

        async def suspend() -> None:
            self._engine.suspend()

        if (client := self._engine.client) is None:
            self._experiment.release_files()
        elif not clients.is_asynchronous(client):
            with suppress(GangError):
                clients.call_sync(client, suspend)


def _check(
    trainable: Objective, policy: Policy | None, search: Search | None, client: Client | None
) -> CheckedPolicy:
    check_trainable(trainable)
    check_search(search)
    clients.check_client(client)
    return CheckedPolicy(policy, trainable)


def _check_together(
    settings: Settings, trainable: Objective, policy: CheckedPolicy, search: Search | None
) -> None:
    if settings.checkpoint_every and (lack := lacks_checkpoints(trainable)):
        raise TypeError(f"checkpoint_every is set, but {lack}")
    if isinstance(search, OptunaSearch):
        check_study(search, settings, policy.chooses)


def _let_go(engine: Engine) -> None:
    """Release the journal and the workers of a runner that was garbage-collected.

    The garbage collector may call this on any thread, in the middle of any other code.
    """
    if engine.experiment.journal is not None:
        engine.experiment.journal.abandon()
    engine.soon(engine.suspend)
