"""Code that is particular to each trainer. None is imported before the user has imported it.

These names are wrapped once their library is imported, and pass the calls of other code through:

- ``lightgbm.dask._train``, through a finder on ``sys.meta_path``, gives a training its turn in a
  gang, checks its classes and categories, and fixes the order of its ranks and rows.
- XGBoost's ``_train_async``, ``map_worker_partitions`` and ``DaskDMatrix._map_local_data`` put a
  training on a gang's data into that gang, with its share of threads, and stop it with its turn.
- Dask's ``CategoricalAccessor.as_known`` lets XGBoost's ranker train on few groups in a gang.
- Only if a private name is missing, the public ``fit``, ``train`` and ``DaskDMatrix`` refuse in a
  gang, and name the release.

Importing `dask_gang.xgboost` or `dask_gang.lightgbm` wraps these for good, since neither library
lets one callback reach the others:

- XGBoost's ``CallbackContainer.before_training`` adds the seeding of rounds and resumes early
  stopping. It costs one more ``allreduce`` for each fit inside ``communicator``.
- LightGBM's ``_InnerPredictor.from_booster``, ``Booster.update`` and
  ``_EarlyStoppingCallback.__call__`` carry a checkpoint's evaluations into the fit, seed each
  round, and show early stopping the earlier rounds.
"""
