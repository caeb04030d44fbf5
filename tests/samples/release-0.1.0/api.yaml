# The public API of dask-gang 0.1.0, written by tests/record_release.py. Do not edit it.
# Later versions may add keys, list items and optional parameters, and must keep all the rest.
exports:
  dask_gang.DeadlockError:
    is a: [GangError, Exception]
  dask_gang.Gang:
    supports: [__aenter__, __aexit__, __enter__, __exit__]
    .acquire: ()
    .distribute: (*collections)
    .release: ()
    .run: (fn, /, *args, **kwargs)
    .use: ()
  dask_gang.GangError:
    is a: [Exception]
  dask_gang.GangPlugin:
    is a: [distributed.SchedulerPlugin]
    call: ()
    .idempotent: true
    .name: dask-gang
    .start: (scheduler)
  dask_gang.InfeasibleError:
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
    call: (cls, /, *init_args, init_kwargs=None, size=None, buffer=2, retries=2, client=None)
    supports: [__aenter__, __aexit__, __await__, __enter__, __exit__]
    .close: (*, wait=True)
    .imap_unordered: (method, items, *, return_exceptions=False)
    .map: (method, items, *, progress=False, return_exceptions=False)
    .submit: (method, /, *args, **kwargs)
  dask_gang.Rank:
    .allgather: (value)
    .allreduce: (value, op='sum')
    .barrier: ()
    .broadcast: (value=None, root=0)
    .torch_group: (backend='gloo', **options)
  dask_gang.WorkerLostError:
    is a: [GangError, Exception]
  dask_gang.dask_setup: (scheduler)
  dask_gang.force_release: (id, client=None)
  dask_gang.gather: (futures, /)
  dask_gang.is_ready: (x)
  dask_gang.on_done: (x, callback)
  dask_gang.ready: (x)
  dask_gang.reserve: (size=None, *, workers=None, data=None, resources=None, strategy='pack', exclusive=False, priority=0, timeout=None, fail_fast=False, name=None, client=None)
  dask_gang.schedule: (work, workers, buffer=2)
  dask_gang.spawn:
    call: (fn, /, *args, **kwargs)
    .options: (*, resources=None, priority=None, workers=None, allow_other_workers=False)
  dask_gang.status: (client=None)
  dask_gang.submit_gang: (fn, /, *args, kwargs=None, retries=0, **reserve_options)
  dask_gang.task: (fn=None, /, *, keep_resources=False)
  dask_gang.timeline: (client=None, *, last=None)
  dask_gang.trials.ASHA:
    call: (min_steps=1, reduction_factor=3)
    .on_result: (trial, result)
  dask_gang.trials.Decision:
    is a: [enum.Enum]
    values:
      CONTINUE: continue
      PAUSE: pause
      STOP: stop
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
  dask_gang.trials.TrialRunner:
    call: (trainable, *, metric, mode='min', max_steps=None, policy=None, search=None, num_trials=None, workers_per_trial=1, resources=None, reuse_actors=True, max_resource_requests=None, checkpoint_every=None, max_failures=0, path=None, client=None)
    supports: [__aenter__, __aexit__, __enter__, __exit__, _repr_html_]
    .add_trial: (config, *, workers=None, resources=None)
    .close: ()
    .pause_trial: (trial)
    .plot: (ax=None)
    .restore: (path, trainable, *, policy=None, search=None, client=None)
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
  dask gang demo:
    --address: text
    --scheduler-file: text
    --tls-ca-file: file
    --tls-cert: file
    --tls-key: file
    --timeout: text, by default 10s
    required parameters: 0
settings:
  gang.max-overtakes: 8
  gang.max-names: 100000
  gang.max-requests: 1000000
  gang.log-after: 30s
  gang.drain.grace: 10s
  gang.drain.restart: true
  gang.drain.copy-timeout: 30s
  gang.tasks.patience: 2s
  gang.tasks.blocked-warning: 5s
  gang.readiness.threads: 16
  gang.pool.worker-timeout: 15s
  gang.pool.adaptive-timeout: 10m
  gang.trials.max-resource-requests: 16
  gang.inspection.page: true
  gang.inspection.history: 20000
  gang.inspection.events-per-second: 200
returned objects:
  status():
    is a: [dataclass]
    supports: [_repr_html_]
    .draining: list
    .holders: list
    .parked: dict
    .pools: list
    .totals: dict
    .waiters: list
    .workers: dict
  status().holders[i]:
    is a: [dataclass]
    .age: number
    .count: number
    .gang: None
    .id: str
    .kind: str
    .name: str
    .names: tuple
    .owner: str
    .position: None
    .priority: number
    .reason: None
    .state: str
    .token: number
  status().waiters[i]:
    is a: [dataclass]
    .age: number
    .count: number
    .gang: None
    .id: str
    .kind: str
    .name: str
    .names: tuple
    .owner: str
    .position: number
    .priority: number
    .reason: str
    .state: str
    .token: None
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
    .end: number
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
    .kind: str
    .name: str
    .number: number
    .start: number
    .state: str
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
    supports: [__aenter__, __aexit__, __enter__, __exit__]
    .acquire: ()
    .distribute: (*collections)
    .name: str
    .release: ()
    .run: (fn, /, *args, **kwargs)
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
    .index: number
    .parts: list
    .size: number
    .torch_group: (backend='gloo', **options)
  submit_gang(...):
    is a: [concurrent.Future]
    supports: [__await__]
    .cancel: ()
    .exception: (timeout=None)
    .result: (timeout=None)
  spawn(...) in a task:
    supports: [__await__]
    .cancel: ()
    .cancelled: ()
    .done: ()
    .exception: (timeout=None)
    .result: (timeout=None)
  spawn.options(...):
    call: (fn, /, *args, **kwargs)
    .options: (*, resources=None, priority=None, workers=None, allow_other_workers=False)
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
    .restore: (path, trainable, *, policy=None, search=None, client=None)
    .run: (*, progress=None)
    .start_trial: (trial)
    .step: ()
    .stop_trial: (trial)
    .to_dataframe: (*, all_steps=False)
    .trials: list
  runner.trials[i]:
    .config: dict
    .error: None
    .failures: number
    .id: number
    .results: list
    .score: number
    .status: str
  ASHA():
    .min_steps: number
    .on_result: (trial, result)
    .reduction_factor: number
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
    .waiters[].position: [number]
    .draining: [list]
    .draining[]: [dict]
    .draining[].worker: [str]
    .draining[].lease: [str]
    .draining[].state: [str]
    .draining[].age: [number]
    .draining[].reason: [str]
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
    .timeline.workers: [dict]
    .timeline.workers.ADDRESS: [str]
    .timeline.start: [number]
    .timeline.end: [number]
    .timeline.queue: [list]
    .timeline.queue[]: [number]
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
    .waiters[].position: [number]
    .draining: [list]
    .draining[]: [dict]
    .draining[].worker: [str]
    .draining[].lease: [str]
    .draining[].state: [str]
    .draining[].age: [number]
    .draining[].reason: [str]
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
      values of kind: [lock, stock, gang, run, turn]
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
      values of kind: [lock, stock, gang, run, turn]
      values of le: ['0.001', '0.01', '0.1', '1.0', '10.0', '60.0', '600.0', '3600.0', +Inf]
    dask_gang_ended:
      type: counter
      samples: [dask_gang_ended_total]
      labels: kind, outcome
      values of kind: [lock, stock, gang, run, turn]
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
