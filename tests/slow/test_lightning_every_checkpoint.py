"""A fit of Lightning that goes on from any of its checkpoints ends as an undisturbed one does."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from clusters import module_client

from dask_gang import Batches, Folder

pytestmark = pytest.mark.filterwarnings("ignore")
client = module_client(1)
LOSSES = [3.0, 1.0, 4.0, 2.0, 5.0, 0.0]


class Trial:
    """Stands in for a trial, and keeps every checkpoint."""

    metric = "step"

    def __init__(self, root, checkpoint=None, id=0):
        self.root, self.checkpoint, self.id, self.saved = root, checkpoint, id, []

    def report(self, metrics, checkpoint):
        copy = shutil.copytree(checkpoint, tempfile.mkdtemp(dir=self.root), dirs_exist_ok=True)
        self.saved.append(Folder(copy))


def fit(trial, callbacks=(), epochs=4, frequency=1, stop_after=None, rows=None, **options):
    import lightning
    import torch

    from dask_gang.lightning import Trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))

        def training_step(self, x, index):
            return self.net(x).square().mean()

        def validation_step(self, x, index):
            self.log("loss", LOSSES[self.current_epoch])
            self.trainer.should_stop |= self.current_epoch == stop_after

        def configure_optimizers(self):
            sgd = torch.optim.SGD(self.parameters(), 0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, factor=0.5, patience=0)
            return [sgd], [{"scheduler": plateau, "monitor": "loss", "frequency": frequency}]

    options |= dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(
        to=trial, max_epochs=epochs, callbacks=[*callbacks], default_root_dir=trial.root, **options
    )
    model, loader = Module(), torch.utils.data.DataLoader(torch.eye(4), 2, shuffle=True)
    trainer.fit(model, loader if rows is None else rows, loader)
    return model.net[1].weight.tolist(), float(trainer.callback_metrics["loss"])


def with_batches(trial, **options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    kept = ModelCheckpoint(tempfile.mkdtemp(dir=trial.root), monitor="loss")
    rows = Batches(np.eye(4, dtype="f4"), batch_size=1).of(None).torch()
    result = fit(trial, [kept], rows=rows, checkpoint_every=2, **options)
    return result, Path(kept.best_model_path).name


class Unsized:
    def __iter__(self):
        import torch

        yield from torch.rand(3, 2, 4)


def two_fits_with_one_stopper(trial):
    from lightning.pytorch.callbacks import EarlyStopping

    stopper = EarlyStopping("loss", patience=1)
    first = fit(trial, [stopper])
    stopper.patience = 10
    return first, fit(trial, [stopper])


@pytest.mark.parametrize(
    "train",
    [
        two_fits_with_one_stopper,
        with_batches,
        lambda trial: fit(trial, epochs=None, max_steps=14, rows=Unsized()),
        lambda trial: with_batches(trial, val_check_interval=2),
        lambda trial: fit(trial, stop_after=1),
        lambda trial: fit(trial, epochs=6, frequency=2),
    ],
)
def test_the_weights_and_the_metrics_are_the_same(client, tmp_path, train):
    import torch

    def run(trial):
        torch.manual_seed(0)
        return train(trial)

    expected = run(first := Trial(tmp_path))
    assert len(first.saved) >= 2
    for checkpoint in first.saved:
        assert run(Trial(tmp_path, checkpoint)) == expected


def test_a_fit_goes_on_with_a_longer_max_time(tmp_path):
    fit(first := Trial(tmp_path), max_time={"seconds": 0.000001})
    fit(second := Trial(tmp_path, first.saved[-1]), max_time={"hours": 1})
    assert (len(first.saved), len(second.saved)) == (1, 3)


def test_a_trial_leaves_the_files_of_the_one_whose_checkpoint_it_takes(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def keeper():
        return ModelCheckpoint(tmp_path / "all", "best", "loss", save_last=True, save_top_k=2)

    fit(donor := Trial(tmp_path), [keeper()])
    files = {file: file.read_bytes() for file in (tmp_path / "all").iterdir()}
    fit(Trial(tmp_path, donor.saved[1], id=1), [own := keeper()], epochs=6)
    assert {file: file.read_bytes() for file in files} == files
    assert Path(own.best_model_path) not in files
    assert sorted(own.best_k_models.values()) == [0, 1]


def test_a_checkpoint_without_the_best_model_does_not_promise_it(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    fit(first := Trial(tmp_path), [ModelCheckpoint(tmp_path / "lost", monitor="loss")], epochs=2)
    shutil.rmtree(tmp_path / "lost")
    for name in ("best.ckpt", "progress.json", "random-0.pickle"):
        (first.saved[-1] / name).unlink()
    kept = ModelCheckpoint(tmp_path / "new", monitor="loss")
    fit(Trial(tmp_path, first.saved[-1]), [kept])
    assert Path(kept.best_model_path).exists()
