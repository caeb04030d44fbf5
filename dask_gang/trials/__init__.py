"""Tune models whose trials each take one worker or a gang of them."""

# A trial is a gang with an actor on its first member, and a step is a call. Results and checkpoints
# leave through the `Sender` that ranks use, and the runner's answer is its next call: go on, save,
# or leave. Every change is a record in the journal and a call of the trial's `TrialState`, and
# `restore` makes the same calls. A result that may be the best waits for its checkpoint, so that
# both go into one record.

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
