gang:
  pool:  # read by the client when a pool is made; null means for ever
    worker-timeout: 15s  # how long items wait for a worker when the pool has none
    adaptive-timeout: 10m  # the same on an adaptive cluster
