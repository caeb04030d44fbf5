# Defaults. Except where noted, the scheduler reads them when the plugin is first registered.
gang:
  max-overtakes: auto  # how often a waiter may be passed before names are kept for it; auto is 8, or more for a wide gang
  max-names: 100000  # names in one request
  max-requests: 1000000  # leases and waiting requests of one client
  log-after: 30s  # a wait this long logs its reason once; null for never
  grow-after: 5s  # how long more workers are free before a run with min_size takes them; read by its client
  isolation: thread  # or process: where ranks and actors run unless a call says; read by the caller
  shared-memory: true  # the processes of a Linux host share large values; each process reads it
  order: arrival  # within a priority; or fair, where the account that has lately used least is first
  idle-timeout: null  # a gang that is idle for this long ends if somebody waits for its workers
  time-limit: null  # for a gang, job or trial that gives none; null for the maximum
  max-time-limit: null  # a request for a longer one is refused

  fair:
    half-life: 6h  # of an account's past usage; null for never
    weights: {}  # by account, such as {research: 2}; any other has 1

  preemption:
    grace: 30s  # how long a preempted gang may go on; null for until it gives way by itself

  processes:  # for isolation: process
    grace: 1s  # how long a cancelled rank may clean up before it is killed; half of drain.grace at most
    exit-timeout: 10m  # how long a child may wait for its threads and exit functions; each worker reads it
    fork: true  # on Linux, fork children from a warm template; each worker reads it
    # The libraries whose vetted modules a template imports once a child has; each worker reads it.
    preload: [numpy, scipy, pandas, pyarrow, sklearn, dask, distributed, xgboost, lightgbm, torch]

  working-dir:
    max-size: 500 MB  # of a snapshot; read by the caller

  jobs:
    folder: null  # where the scheduler keeps detached jobs, so that they outlive it
    retention: 30d  # how long an ended job is kept, with its logs and result; null for ever
    max-log-size: 100 MB  # for each job; beyond that, the beginning and the end are kept
    drivers-per-worker: 8  # further drivers wait

  drain:
    grace: 10s  # how long a cancelled rank may take to stop; trial runners read it too
    restart: true  # then restart its worker, unless other work has state there; false always quarantines it
    copy-timeout: 30s  # give up copying a stuck worker's data after this long without progress

  tasks:  # each worker reads these when it gets the plugin
    patience: 2s  # how long a @task and an ordinary task wait for each other's slot
    blocked-warning: 5s  # log a body that keeps ready tasks off its thread for this long
    retire-timeout: 1m  # on the scheduler: how long retiring a worker waits for the trees at work on it

  readiness:
    threads: 16  # on_done callbacks that may run at once in a process; read at the first on_done

  pool:  # read by the client when a pool is made; null means for ever
    worker-timeout: 15s  # how long items wait for a worker when the pool has none
    adaptive-timeout: 10m  # the same on an adaptive cluster

  trials:  # read by the client when a runner is made
    max-resource-requests: 16  # waiting trials that a runner asks workers for; 1 with Optuna

  inspection:
    page: auto  # serve /gang if the scheduler serves Dask's own /info pages; or true, or false
    history: 20000  # past leases kept for the timeline; one on four workers counts four times
    events-per-second: 200  # under the topic "gang"; the rest are only counted; 0 for none
