gang:
  readiness:
    threads: 16  # on_done callbacks that may run at once in a process; read at the first on_done
