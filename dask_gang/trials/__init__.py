"""Tune models whose trials each take one worker or a gang of them."""

# A trial runs in an actor on the first member of a gang, and each step is a call of that actor.
# Results and checkpoints leave the worker through the `Sender` that ranks also use. The runner
# answers with its next call: take a step, save, or begin another trial. Every change to a trial is
# a record in the journal and a method call on its `TrialState`, and `restore` replays the records
# through the same methods. A result that may be the best is not recorded until its checkpoint is
# stored, so that both go into one record.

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
