# Defaults. Except where noted, the scheduler reads them when the plugin is first registered.
gang:
  max-overtakes: 8  # how often a waiter may be passed before names are kept for it
  max-names: 100000  # names in one request
  max-requests: 1000000  # leases and waiting requests of one client
  log-after: 30s  # a wait this long logs its reason once; null for never

  drain:
    grace: 10s  # how long a cancelled rank may take to stop
    restart: true  # then restart its worker through the nanny; false quarantines it instead
    copy-timeout: 30s  # give up copying a stuck worker's data after this long without progress
