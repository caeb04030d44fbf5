gang:
  trials:
    max-resource-requests: 16  # how many waiting trials a runner asks workers for (1 with Optuna)
