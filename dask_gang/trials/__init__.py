"""Tune models whose trials each take one worker or a gang of them."""

from dask_gang.trials._function import TrialHandle
from dask_gang.trials._optuna import OptunaSearch
from dask_gang.trials._pbt import PBT
from dask_gang.trials._policies import ASHA, Decision, Policy, SuccessiveHalving
from dask_gang.trials._runner import TrialRunner
from dask_gang.trials._states import TrialStatus
from dask_gang.trials._storage.journal import JournalError
from dask_gang.trials._trainable import Trainable
from dask_gang.trials._trial import Trial

__all__ = [
    "ASHA",
    "PBT",
    "Decision",
    "JournalError",
    "OptunaSearch",
    "Policy",
    "SuccessiveHalving",
    "Trainable",
    "Trial",
    "TrialHandle",
    "TrialRunner",
    "TrialStatus",
]
