# The public API of dask-gang 0.2.0, written by tests/record_release.py. Do not edit it.
# Later versions may add keys, list items and optional parameters, and must keep all the rest.
exports:
  dask_gang.Batches:
    is a: [dataclass]
    call: (*collections, batch_size=256, shuffle=False, seed=0, drop_last=False, readers=12, categories=None, client=None)
    supports: [__await__, __iter__, __len__]
    .of: (rank, epoch=0, start=0)
    .weight: (rank, step)
  dask_gang.CheckpointError:
    is a: [GangError, OSError, Exception]
  dask_gang.DeadlockError:
    is a: [GangError, Exception]
  dask_gang.Folder:
    is a: [os.PathLike, abc.ABC]
    call: (path)
  dask_gang.Gang:
    supports: [__aenter__, __aexit__, __enter__, __exit__, _repr_html_]
    .acquire: ()
    .distribute: (*collections, shuffle=False, seed=None, groups=None, drop_remainder=False, name=None)
    .group_sizes: (ids)
    .launch: (command, *, cwd=None)
    .release: ()
    .run: (fn, /, *args, **kwargs)
    .stacks: ()
    .use: ()
  dask_gang.GangError:
    is a: [Exception]
  dask_gang.GangPlugin:
    is a: [distributed.SchedulerPlugin]
    call: ()
    .idempotent: true
    .name: dask-gang
    .start: (scheduler)
  dask_gang.Handle:
    call: (job)
    supports: [__await__]
    .cancel: ()
    .cancelled: ()
    .done: ()
    .exception: (timeout=None)
    .result: (timeout=None)
  dask_gang.InfeasibleError:
    is a: [GangError, Exception]
  dask_gang.Job:
    is a: [concurrent.Future]
    call: (client, id, name, detached)
    supports: [__await__, _repr_html_]
    .cancel: ()
    .exception: (timeout=None)
    .logs: (*, follow=False)
    .result: (timeout=None)
    .submitted: ()
  dask_gang.JournalError:
    is a: [GangError, Exception]
  dask_gang.LeaseLostError:
    is a: [GangError, Exception]
  dask_gang.MultiLock:
    call: (names, client=None, *, priority=0, ttl=None)
    supports: [__aenter__, __aexit__, __enter__, __exit__]
    .acquire: (blocking=True, timeout=None, num_locks=None)
    .locked: ()
    .release: ()
  dask_gang.Pool:
    call: (cls, /, *init_args, init_kwargs=None, size=None, buffer=2, retries=2, per_worker=1, workers=None, resources=None, concurrency=1, timeout=None, isolation=None, env=None, working_dir=None, close_actors=False, client=None)
    supports: [__aenter__, __aexit__, __await__, __enter__, __exit__]
    .broadcast: (method, /, *args, replay=True, **kwargs)
    .close: (*, wait=True)
    .imap_unordered: (method, items, *, return_exceptions=False)
    .map: (method, items, *, progress=False, return_exceptions=False)
    .submit: (method, /, *args, **kwargs)
  dask_gang.PreemptedError:
    is a: [LeaseLostError, GangError, Exception]
  dask_gang.Rank:
    .allgather: (value)
    .allreduce: (value, op='sum')
    .barrier: ()
    .broadcast: (value=None, root=0)
    .jax_group: (**options)
    .report: (metrics, checkpoint=None, *, wait=True)
    .torch_group: (backend='gloo', **options)
    .xgboost_group: ()
  dask_gang.RankExitError:
    is a: [GangError, Exception]
  dask_gang.StalledError:
    is a: [GangError, Exception]
  dask_gang.Status:
    is a: [dataclass]
    call: (holders, waiters, draining, parked, pools, workers, totals, unfit=..., runs=..., trees=..., accounts=..., processes=..., page=None, unplaced=...)
    supports: [_repr_html_]
  dask_gang.TimeLimitError:
    is a: [LeaseLostError, GangError, Exception]
  dask_gang.Timeline:
    is a: [dataclass]
    call: (spans, workers, start, end, queue, absences=(), omitted=0)
    supports: [_repr_html_, _repr_svg_]
    .omitted: 0
    .save: (path)
    .to_svg: ()
  dask_gang.WaitTimeoutError:
    is a: [GangError, TimeoutError, OSError, Exception]
  dask_gang.WorkerLostError:
    is a: [GangError, Exception]
  dask_gang.actor_index: ()
  dask_gang.as_completed: (items, *, timeout=None)
  dask_gang.current_rank: ()
  dask_gang.dask_setup: (scheduler)
  dask_gang.force_release: (id, client=None)
  dask_gang.gather: (futures, /, return_exceptions=False)
  dask_gang.get_job: (job, *, client=None)
  dask_gang.is_ready: (x)
  dask_gang.jobs: (*, client=None)
  dask_gang.on_done: (x, callback)
  dask_gang.ready: (x)
  dask_gang.register_thread_local: (name, get, set)
  dask_gang.reserve: (size=None, *, data=None, on_report=None, client=None, min_size=None, workers=None, resources=None, strategy='pack', uses=None, exclusive=False, priority=0, preemptible=False, account=None, timeout=None, fail_fast=False, stall_timeout=None, idle_timeout=None, time_limit=None, isolation=None, env=None, working_dir=None, ranks_per_worker=1, name=None)
  dask_gang.schedule: (work, workers, buffer=2)
  dask_gang.spawn:
    call: (fn, /, *args, **kwargs)
    .options: (*, resources=None, priority=None, workers=None, allow_other_workers=False, retries=None)
  dask_gang.status: (client=None)
  dask_gang.submit_driver: (fn, /, *args, kwargs=None, retries=0, name=None, working_dir=None, env=None, cwd=None, workers=None, resources=None, timeout=None, time_limit=None, client=None)
  dask_gang.submit_gang: (fn, /, *args, kwargs=None, data=None, retries=0, detach=False, cwd=None, path=None, storage_options=None, resume=False, metric=None, mode='min', keep=None, progress=False, on_report=None, client=None, size=None, min_size=None, workers=None, resources=None, strategy='pack', uses=None, exclusive=False, priority=0, preemptible=False, account=None, timeout=None, fail_fast=False, stall_timeout=None, idle_timeout=None, time_limit=None, isolation=None, env=None, working_dir=None, ranks_per_worker=1, name=None, **options)
  dask_gang.task: (fn=None, /, *, keep_resources=False)
  dask_gang.timeline: (client=None, *, last=None)
  dask_gang.wait: (items, *, count=None, timeout=None)
  dask_gang.trials.ASHA:
    call: (min_steps=1, reduction_factor=3)
    .on_result: (trial, result)
  dask_gang.trials.PBT:
    call: (interval, mutations, quantile=0.25, seed=None)
    .choose: (paused)
    .on_result: (trial, result)
  dask_gang.trials.Decision:
    is a: [enum.Enum]
    values:
      CONTINUE: continue
      PAUSE: pause
      STOP: stop
  dask_gang.trials.JournalError:
    is a: [GangError, Exception]
  dask_gang.trials.OptunaSearch:
    call: (study, space)
  dask_gang.trials.Policy:
    .on_result: (trial, result)
  dask_gang.trials.SuccessiveHalving:
    call: (min_steps=1, reduction_factor=3)
    .choose: (paused)
    .on_result: (trial, result)
  dask_gang.trials.Trainable:
    call: ()
    .cleanup: ()
    .load: (state)
    .reset: (config)
    .save: ()
    .setup: (config)
    .step: ()
  dask_gang.trials.Trial: {}
  dask_gang.trials.TrialHandle:
    .report: (metrics, checkpoint=None, *, wait=True)
    .run: (fn, /, *args, **kwargs)
  dask_gang.trials.TrialRunner:
    call: (trainable, *, metric, mode='min', max_steps=None, policy=None, search=None, num_trials=None, workers_per_trial=1, reuse_actors=True, max_resource_requests=None, checkpoint_every=None, max_failures=0, time_budget=None, keep_best=1, best_of='all', max_concurrent=None, path=None, checkpoint_path=None, storage_options=None, client=None, min_size=None, workers=None, resources=None, strategy='pack', uses=None, exclusive=False, priority=0, preemptible=False, account=None, timeout=None, fail_fast=False, stall_timeout=None, idle_timeout=None, time_limit=None, isolation=None, env=None, working_dir=None, ranks_per_worker=1, name=None)
    supports: [__aenter__, __aexit__, __enter__, __exit__, _repr_html_]
    .add_trial: (config, *, workers=None, resources=None)
    .close: ()
    .pause_trial: (trial)
    .plot: (ax=None)
    .restore: (path, trainable, *, policy=None, search=None, num_trials=None, max_steps=None, time_budget=None, retry_errors=False, checkpoint_path=None, storage_options=None, client=None)
    .run: (*, progress=None)
    .start_trial: (trial)
    .step: ()
    .stop_trial: (trial)
    .to_dataframe: (*, all_steps=False)
  dask_gang.trials.TrialStatus:
    is a: [str, enum.Enum]
    values:
      PENDING: PENDING
      SCHEDULED: SCHEDULED
      RUNNING: RUNNING
      PAUSED: PAUSED
      TERMINATED: TERMINATED
      ERROR: ERROR
  dask_gang.__version__: str
glue:
  dask_gang.xgboost.ReportCallback:
    is a: [xgboost.TrainingCallback]
    call: (to=None, *, checkpoint_every=10, on_report=None)
    .after_iteration: (model, epoch, evals_log)
  dask_gang.xgboost.communicator: (rank)
  dask_gang.xgboost.matrix: (rank, batches, on_disk=False, **options)
  dask_gang.lightgbm.ReportCallback:
    call: (to=None, *, checkpoint_every=10, on_report=None)
  dask_gang.lightning.Trainer:
    is a: [lightning.Trainer]
    call: (*, to=None, checkpoint_every=None, **options)
    .fit: (*args, ckpt_path=None, **kwargs)
  dask_gang.transformers.train: (trainer, *, to=None, **options)
  dask_gang.sklearn.GangSearchCV:
    is a: [sklearn.BaseSearchCV]
    call: (estimator, param_grid=None, *, search=None, cv=5, scoring=None, workers_per_fit=1, refit=True, error_score=..., return_train_score=False, **runner_options)
    .decision_function: (self, X)
    .fit: (X, y=None, **params)
    .get_params: (deep=True)
    .predict: (self, X)
    .predict_log_proba: (self, X)
    .predict_proba: (self, X)
    .score: (X, y=None, **params)
    .set_params: (**params)
    .transform: (self, X)
  dask_gang.__version__: str
commands:
  dask gang status:
    argument 1: optional, takes 1
    --json: flag
    --watch: flag
    --interval: text, by default 1s
    --limit: integer range
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang release:
    argument 1: optional, takes any number
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang drain:
    argument 1: optional, takes any number
    --wait: flag
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang stacks:
    argument 1: optional, takes any number
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang jobs:
    argument 1: optional, takes 1
    --json: flag
    --limit: integer range
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang logs:
    argument 1: optional, takes any number
    --follow: flag
    -f: flag
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang wait:
    argument 1: optional, takes any number
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang cancel:
    argument 1: optional, takes any number
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang check:
    argument 1: optional, takes 1
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang run:
    argument 1: optional, takes any number
    --cwd: text
    --retries: integer range, by default 0
    --path: text
    --resume: flag
    --detach: flag
    --driver: flag
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
  dask gang demo:
    --address: text
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
settings:
  gang.max-overtakes: auto
  gang.max-names: 100000
  gang.max-requests: 1000000
  gang.log-after: 30s
  gang.grow-after: 5s
  gang.isolation: thread
  gang.shared-memory: true
  gang.order: arrival
  gang.idle-timeout: null
  gang.time-limit: null
  gang.max-time-limit: null
  gang.fair.half-life: 6h
  gang.fair.weights: {}
  gang.preemption.grace: 30s
  gang.processes.grace: 1s
  gang.processes.exit-timeout: 10m
  gang.processes.fork: true
  gang.processes.preload: [numpy, scipy, pandas, pyarrow, sklearn, dask, distributed, xgboost, lightgbm, torch]
  gang.working-dir.max-size: 500 MB
  gang.jobs.folder: null
  gang.jobs.retention: 30d
  gang.jobs.max-log-size: 100 MB
  gang.jobs.drivers-per-worker: 8
  gang.drain.grace: 10s
  gang.drain.restart: true
  gang.drain.copy-timeout: 30s
  gang.tasks.patience: 2s
  gang.tasks.blocked-warning: 5s
  gang.tasks.retire-timeout: 1m
  gang.readiness.threads: 16
  gang.pool.worker-timeout: 15s
  gang.pool.adaptive-timeout: 10m
  gang.trials.max-resource-requests: 16
  gang.inspection.page: auto
  gang.inspection.history: 20000
  gang.inspection.events-per-second: 200
returned objects:
  status():
    is a: [dataclass]
    supports: [_repr_html_]
    .accounts: list
    .draining: list
    .holders: list
    .page: str
    .parked: dict
    .pools: list
    .processes: list
    .runs: list
    .totals: dict
    .trees: list
    .unfit: dict
    .unplaced: list
    .waiters: list
    .workers: dict
  status().holders[i]:
    is a: [dataclass]
    .account: str
    .age: number
    .count: number
    .expected_start: None
    .gang: None
    .id: str
    .idle: number
    .kind: str
    .name: str
    .names: tuple
    .owner: str
    .position: None
    .preempted: bool
    .preemptible: bool
    .priority: number
    .reason: None
    .state: str
    .time_limit: None
    .token: number
    .uses: None
  status().waiters[i]:
    is a: [dataclass]
    .account: str
    .age: number
    .count: number
    .expected_start: None
    .gang: None
    .id: str
    .idle: None
    .kind: str
    .name: str
    .names: tuple
    .owner: str
    .position: number
    .preempted: bool
    .preemptible: bool
    .priority: number
    .reason: str
    .state: str
    .time_limit: None
    .token: None
    .uses: None
  status().draining[i]:
    is a: [dataclass]
    .age: number
    .lease: str
    .reason: str
    .state: str
    .worker: str
  status().pools[i]:
    is a: [dataclass]
    .actors: tuple
    .backlog: number
    .id: str
    .in_flight: number
    .name: str
    .owner: str
    .reason: str
    .size: number
  timeline():
    is a: [dataclass]
    supports: [_repr_html_, _repr_svg_]
    .absences: tuple
    .end: number
    .omitted: number
    .queue: tuple
    .save: (path)
    .spans: list
    .start: number
    .to_svg: ()
    .workers: dict
  timeline().spans[i]:
    is a: [dataclass]
    .end: number
    .error: str
    .gang: None
    .id: str
    .job: None
    .kind: str
    .lost_worker: None
    .name: str
    .number: number
    .outcome: str
    .owner: str
    .shared: bool
    .start: number
    .state: str
    .terms: str
    .waited: number
    .workers: tuple
  MultiLock(...):
    supports: [__aenter__, __aexit__, __enter__, __exit__]
    .acquire: (blocking=True, timeout=None, num_locks=None)
    .client: object
    .held: tuple
    .locked: ()
    .names: list
    .priority: number
    .release: ()
    .token: number
    .ttl: number
  reserve(...):
    supports: [__aenter__, __aexit__, __enter__, __exit__, _repr_html_]
    .acquire: ()
    .checkpoint: None
    .distribute: (*collections, shuffle=False, seed=None, groups=None, drop_remainder=False, name=None)
    .group_sizes: (ids)
    .launch: (command, *, cwd=None)
    .name: str
    .preempted: bool
    .release: ()
    .reports: list
    .run: (fn, /, *args, **kwargs)
    .stacks: ()
    .token: number
    .use: ()
    .workers: list
  gang.use():
    supports: [__aenter__, __aexit__, __enter__, __exit__]
  rank:
    .allgather: (value)
    .allreduce: (value, op='sum')
    .attempt: number
    .barrier: ()
    .broadcast: (value=None, root=0)
    .cancelled: bool
    .checkpoint: None
    .checkpoints: list
    .datasets: dict
    .index: number
    .jax_group: (**options)
    .local_index: number
    .parts: list
    .preempted: bool
    .report: (metrics, checkpoint=None, *, wait=True)
    .size: number
    .state: dict
    .torch_group: (backend='gloo', **options)
    .units: dict
    .xgboost_group: ()
  submit_gang(...):
    is a: [concurrent.Future]
    supports: [__await__, _repr_html_]
    .attempts: list
    .best_checkpoint: None
    .best_checkpoints: list
    .cancel: ()
    .checkpoint: None
    .checkpoints: list
    .detached: bool
    .exception: (timeout=None)
    .id: str
    .logs: (*, follow=False)
    .name: None
    .reports: list
    .result: (timeout=None)
    .state: str
    .submitted: ()
  submit_gang(..., detach=True):
    is a: [concurrent.Future]
    supports: [__await__, _repr_html_]
    .add_done_callback: (fn)
    .attempts: list
    .best_checkpoint: None
    .best_checkpoints: list
    .cancel: ()
    .checkpoint: number
    .checkpoints: list
    .detached: bool
    .end_unread: ()
    .exception: (timeout=None)
    .fetch_reports: ()
    .follow: ()
    .follows_reports: bool
    .id: str
    .is_wanted: bool
    .logs: (*, follow=False)
    .lose: (why, may_go_on=True)
    .name: str
    .reports: list
    .result: (timeout=None)
    .send: (work)
    .state: str
    .submitted: ()
    .update: (record)
    .when_ended: (callback)
  job.attempts[i]:
    is a: [dataclass]
    .end: number
    .reason: None
    .start: number
    .workers: list
  get_job(...):
    is a: [concurrent.Future]
    supports: [__await__, _repr_html_]
    .add_done_callback: (fn)
    .attempts: list
    .best_checkpoint: None
    .best_checkpoints: list
    .cancel: ()
    .checkpoint: number
    .checkpoints: list
    .detached: bool
    .end_unread: ()
    .exception: (timeout=None)
    .fetch_reports: ()
    .follow: ()
    .follows_reports: bool
    .id: str
    .is_wanted: bool
    .logs: (*, follow=False)
    .lose: (why, may_go_on=True)
    .name: str
    .reports: list
    .result: (timeout=None)
    .send: (work)
    .state: str
    .submitted: ()
    .update: (record)
    .when_ended: (callback)
  wait(...):
    is a: [tuple]
    supports: [__await__]
    .done: list
    .pending: list
  Folder(...):
    is a: [os.PathLike, abc.ABC]
  Batches(...):
    is a: [dataclass]
    supports: [__await__, __iter__, __len__]
    .batch_size: number
    .drop_last: bool
    .of: (rank, epoch=0, start=0)
    .readers: number
    .seed: number
    .shuffle: bool
    .weight: (rank, step)
  batches.of(...):
    supports: [__iter__, __len__, __next__]
    .torch: (dtype=None)
  spawn(...) in a task:
    supports: [__await__]
    .cancel: ()
    .cancelled: ()
    .done: ()
    .exception: (timeout=None)
    .result: (timeout=None)
  spawn.options(...):
    call: (fn, /, *args, **kwargs)
    .options: (*, resources=None, priority=None, workers=None, allow_other_workers=False, retries=None)
  on_done(...):
    is a: [concurrent.Future]
    supports: [__await__]
    .cancel: ()
    .exception: (timeout=None)
    .result: (timeout=None)
  schedule(...)[i]:
    is a: [concurrent.Future]
    supports: [__await__]
    .cancel: ()
    .exception: (timeout=None)
    .result: (timeout=None)
  pool.submit(...):
    is a: [concurrent.Future]
    supports: [__await__]
    .cancel: ()
    .exception: (timeout=None)
    .result: (timeout=None)
  pool.imap_unordered(...):
    supports: [__aiter__, __anext__, __iter__, __next__]
    .close: ()
  TrialRunner(...):
    supports: [__aenter__, __aexit__, __enter__, __exit__, _repr_html_]
    .add_trial: (config, *, workers=None, resources=None)
    .best: object
    .close: ()
    .finished: bool
    .pause_trial: (trial)
    .plot: (ax=None)
    .restore: (path, trainable, *, policy=None, search=None, num_trials=None, max_steps=None, time_budget=None, retry_errors=False, checkpoint_path=None, storage_options=None, client=None)
    .run: (*, progress=None)
    .start_trial: (trial)
    .step: ()
    .stop_trial: (trial)
    .to_dataframe: (*, all_steps=False)
    .trials: list
  runner.trials[i]:
    .checkpoint: tuple
    .config: dict
    .error: None
    .failures: number
    .id: number
    .lineage: tuple
    .results: list
    .score: number
    .status: str
  ASHA():
    .min_steps: number
    .on_result: (trial, result)
    .reduction_factor: number
  PBT(...):
    .choose: (paused)
    .interval: number
    .mutations: dict
    .on_result: (trial, result)
    .quantile: number
    .seed: None
  SuccessiveHalving():
    .choose: (paused)
    .min_steps: number
    .on_result: (trial, result)
    .reduction_factor: number
  'error: timeout':
    is a: [GangError, TimeoutError, OSError, Exception]
  'error: illegal call':
    is a: [GangError, ValueError, Exception]
  'error: existing experiment':
    is a: [JournalError, GangError, FileExistsError, OSError, Exception]
  'error: missing experiment':
    is a: [JournalError, GangError, FileNotFoundError, OSError, Exception]
  'error: damaged journal':
    is a: [GangError, Exception]
outputs:
  routes:
    /gang: 200 text/html
    /gang?limit=1&find=held&last=5m: 200 text/html
    /gang?limit=many: 400 text/plain
    /gang?last=soon: 400 text/plain
    /gang/: 200 text/html
    /gang/?limit=1&find=held&last=5m: 200 text/html
    /gang/?limit=many: 400 text/plain
    /gang/?last=soon: 400 text/plain
    /gang.json: 200 application/json
    /gang.json?limit=1&find=held&last=5m: 200 application/json
    /gang.json?limit=many: 400 text/plain
    /gang.json?last=soon: 400 text/plain
  /gang.json:
    .holders: [list]
    .holders[]: [dict]
    .holders[].id: [str]
    .holders[].name: [str]
    .holders[].kind: [str]
    .holders[].state: [str]
    .holders[].owner: [str]
    .holders[].names: [list]
    .holders[].names[]: [str]
    .holders[].count: [number]
    .holders[].age: [number]
    .holders[].priority: [number]
    .holders[].token: [number]
    .holders[].gang: [str]
    .holders[].reason: [str]
    .holders[].uses: []
    .holders[].account: [str]
    .holders[].preemptible: [bool]
    .holders[].preempted: [bool]
    .holders[].idle: [number]
    .holders[].time_limit: []
    .holders[].expected_start: []
    .waiters: [list]
    .waiters[]: [dict]
    .waiters[].id: [str]
    .waiters[].name: [str]
    .waiters[].kind: [str]
    .waiters[].state: [str]
    .waiters[].owner: [str]
    .waiters[].names: [list]
    .waiters[].names[]: [str]
    .waiters[].count: [number]
    .waiters[].age: [number]
    .waiters[].priority: [number]
    .waiters[].token: []
    .waiters[].gang: []
    .waiters[].reason: [str]
    .waiters[].uses: []
    .waiters[].account: [str]
    .waiters[].preemptible: [bool]
    .waiters[].preempted: [bool]
    .waiters[].idle: []
    .waiters[].time_limit: []
    .waiters[].expected_start: []
    .waiters[].position: [number]
    .draining: [list]
    .draining[]: [dict]
    .draining[].worker: [str]
    .draining[].lease: [str]
    .draining[].state: [str]
    .draining[].age: [number]
    .draining[].reason: [str]
    .accounts: [list]
    .processes: [list]
    .runs: [list]
    .trees: [list]
    .parked: [dict]
    .parked.ADDRESS: [number]
    .pools: [list]
    .pools[]: [dict]
    .pools[].id: [str]
    .pools[].name: [str]
    .pools[].owner: [str]
    .pools[].size: [number]
    .pools[].actors: [list]
    .pools[].actors[]: [str]
    .pools[].backlog: [number]
    .pools[].in_flight: [number]
    .pools[].reason: [str]
    .unplaced: [list]
    .unfit: [dict]
    .workers: [dict]
    .workers.ADDRESS: [str]
    .totals: [dict]
    .totals.holders: [number]
    .totals.waiters: [number]
    .timeline: [dict]
    .timeline.spans: [list]
    .timeline.spans[]: [dict]
    .timeline.spans[].id: [str]
    .timeline.spans[].name: [str]
    .timeline.spans[].kind: [str]
    .timeline.spans[].state: [str]
    .timeline.spans[].workers: [list]
    .timeline.spans[].workers[]: [str]
    .timeline.spans[].start: [number]
    .timeline.spans[].end: [number]
    .timeline.spans[].waited: [number]
    .timeline.spans[].gang: [str]
    .timeline.spans[].number: [number]
    .timeline.spans[].error: [str]
    .timeline.spans[].owner: [str]
    .timeline.spans[].outcome: [str]
    .timeline.spans[].lost_worker: []
    .timeline.spans[].terms: [str]
    .timeline.spans[].shared: [bool]
    .timeline.spans[].job: []
    .timeline.workers: [dict]
    .timeline.workers.ADDRESS: [str]
    .timeline.start: [number]
    .timeline.end: [number]
    .timeline.queue: [list]
    .timeline.queue[]: [number]
    .timeline.absences: [list]
    .timeline.omitted: [number]
    .past: [list]
    .past[]: [dict]
    .past[].id: [str]
    .past[].name: [str]
    .past[].kind: [str]
    .past[].state: [str]
    .past[].workers: [list]
    .past[].workers[]: [str]
    .past[].start: [number]
    .past[].end: [number]
    .past[].waited: [number]
    .past[].gang: []
    .past[].number: [number]
    .past[].error: [str]
    .past[].owner: [str]
    .past[].outcome: [str]
    .past[].lost_worker: []
    .past[].terms: [str]
    .past[].shared: [bool]
    .past[].job: []
    .past_jobs: [list]
    .past_jobs[]: [dict]
    .past_jobs[].id: [str]
    .past_jobs[].name: [str]
    .past_jobs[].kind: [str]
    .past_jobs[].detached: [bool]
    .past_jobs[].owner: [str]
    .past_jobs[].submitted: [number]
    .past_jobs[].ended: [number]
    .past_jobs[].state: [str]
    .past_jobs[].attempts: [list]
    .past_jobs[].attempts[]: [dict]
    .past_jobs[].attempts[].workers: [list]
    .past_jobs[].attempts[].workers[]: [str]
    .past_jobs[].attempts[].start: [number]
    .past_jobs[].attempts[].end: [number]
    .past_jobs[].attempts[].reason: [str]
    .past_jobs[].error: [str]
    .past_jobs[].exit_code: [number]
    .past_jobs[].retries: [number]
    .past_jobs[].retries_used: [number]
    .past_jobs[].size: []
    .past_jobs[].path: []
    .past_jobs[].has_reports: [bool]
  dask gang status --json:
    .holders: [list]
    .holders[]: [dict]
    .holders[].id: [str]
    .holders[].name: [str]
    .holders[].kind: [str]
    .holders[].state: [str]
    .holders[].owner: [str]
    .holders[].names: [list]
    .holders[].names[]: [str]
    .holders[].count: [number]
    .holders[].age: [number]
    .holders[].priority: [number]
    .holders[].token: [number]
    .holders[].gang: [str]
    .holders[].reason: [str]
    .holders[].uses: []
    .holders[].account: [str]
    .holders[].preemptible: [bool]
    .holders[].preempted: [bool]
    .holders[].idle: [number]
    .holders[].time_limit: []
    .holders[].expected_start: []
    .waiters: [list]
    .waiters[]: [dict]
    .waiters[].id: [str]
    .waiters[].name: [str]
    .waiters[].kind: [str]
    .waiters[].state: [str]
    .waiters[].owner: [str]
    .waiters[].names: [list]
    .waiters[].names[]: [str]
    .waiters[].count: [number]
    .waiters[].age: [number]
    .waiters[].priority: [number]
    .waiters[].token: []
    .waiters[].gang: []
    .waiters[].reason: [str]
    .waiters[].uses: []
    .waiters[].account: [str]
    .waiters[].preemptible: [bool]
    .waiters[].preempted: [bool]
    .waiters[].idle: []
    .waiters[].time_limit: []
    .waiters[].expected_start: []
    .waiters[].position: [number]
    .draining: [list]
    .draining[]: [dict]
    .draining[].worker: [str]
    .draining[].lease: [str]
    .draining[].state: [str]
    .draining[].age: [number]
    .draining[].reason: [str]
    .accounts: [list]
    .processes: [list]
    .runs: [list]
    .trees: [list]
    .parked: [dict]
    .parked.ADDRESS: [number]
    .pools: [list]
    .pools[]: [dict]
    .pools[].id: [str]
    .pools[].name: [str]
    .pools[].owner: [str]
    .pools[].size: [number]
    .pools[].actors: [list]
    .pools[].actors[]: [str]
    .pools[].backlog: [number]
    .pools[].in_flight: [number]
    .pools[].reason: [str]
    .unplaced: [list]
    .unfit: [dict]
    .workers: [dict]
    .workers.ADDRESS: [str]
    .totals: [dict]
    .totals.holders: [number]
    .totals.waiters: [number]
  metrics:
    dask_gang_leases:
      type: gauge
      samples: [dask_gang_leases]
      labels: kind, state
      values of kind: [lock, stock, gang, run, turn, driver]
      values of state: [waiting, held, draining]
    dask_gang_longest_wait_seconds:
      type: gauge
      samples: [dask_gang_longest_wait_seconds]
      labels: ''
    dask_gang_workers:
      type: gauge
      samples: [dask_gang_workers]
      labels: state
      values of state: [free, held, draining, quarantined]
    dask_gang_parked_tasks:
      type: gauge
      samples: [dask_gang_parked_tasks]
      labels: ''
    dask_gang_pool_backlog:
      type: gauge
      samples: [dask_gang_pool_backlog]
      labels: ''
    dask_gang_wait_seconds:
      type: histogram
      samples: [dask_gang_wait_seconds_bucket, dask_gang_wait_seconds_count, dask_gang_wait_seconds_sum]
      labels: kind, le
      values of kind: [lock, stock, gang, run, turn, driver]
      values of le: ['0.001', '0.01', '0.1', '1.0', '10.0', '60.0', '600.0', '3600.0', +Inf]
    dask_gang_ended:
      type: counter
      samples: [dask_gang_ended_total]
      labels: kind, outcome
      values of kind: [lock, stock, gang, run, turn, driver]
      values of outcome: [released, lost, withdrawn, failed]
  events:
    gang:
      drained:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: [number]
        .seconds: [number]
        .error: [str]
        .reason: [str]
      draining:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: [number]
        .workers: [tuple]
        .workers[]: [str]
        .error: [str]
        .reason: [str]
      failed:
        .action: [str]
        .id: [str]
        .name: []
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .count: [number]
        .token: []
        .seconds: [number]
        .error: [str]
        .reason: [str]
      granted:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: [number]
        .waited: [number]
      job:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: [number]
        .outcome: [str]
        .error: [str]
        .reason: [str]
      lost:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: [number]
        .seconds: [number]
        .error: [str]
        .reason: [str]
      quarantine-ended:
        .action: [str]
        .worker: [str]
      quarantined:
        .action: [str]
        .worker: [str]
        .reason: [str]
      released:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: [number]
        .seconds: [number]
      requested:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: []
      skipped:
        .action: [str]
        .count: [number]
      withdrawn:
        .action: [str]
        .id: [str]
        .name: [str]
        .kind: [str]
        .owner: [str]
        .names: [tuple]
        .names[]: [str]
        .count: [number]
        .token: []
        .seconds: [number]
    gang-unfit:
      .problem: [str]
      .worker: [str]
