gang:
  tasks:  # each worker reads these when it gets the plugin
    patience: 2s  # how long a @task and an ordinary task wait for each other's slot
    blocked-warning: 5s  # log a body that keeps ready tasks off its thread for this long
