"""A resumed fit of Lightning ends as an undisturbed one does, although its folder is new."""

import os
from pathlib import Path

import pytest
from clusters import module_client

from dask_gang import reserve, submit_gang

client = module_client(2)
#: The validation loss of each epoch. Early stopping ends the fit after the fifth.
LOSSES = [3.0, 1.0, 4.0, 2.0, 5.0, 0.0]


def train(rank, folder, crash_at, limit):
    import lightning
    import torch
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    from dask_gang.lightning import Trainer

    def crash(at):
        if at == crash_at and rank.attempt == 0:
            raise OSError("once")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))

        def on_train_epoch_start(self):
            crash(self.current_epoch)

        def training_step(self, x, index):
            return (self.net(x) - x.sum(1, keepdim=True)).square().mean()

        def validation_step(self, x, index):
            self.log("loss", LOSSES[self.current_epoch], sync_dist=True)

        def configure_optimizers(self):
            sgd = torch.optim.SGD(self.parameters(), 0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, factor=0.5, patience=0)
            return {"optimizer": sgd, "lr_scheduler": plateau, "monitor": "loss"}

    torch.manual_seed(0)
    rows, model = torch.rand(16, 4), Module()
    torch.manual_seed(rank.index)
    kept = ModelCheckpoint(folder / str(rank.attempt), monitor="loss")
    trainer = Trainer(
        **limit,
        callbacks=[kept, EarlyStopping("loss", patience=3)],
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    )
    loader = torch.utils.data.DataLoader
    trainer.fit(model, loader(rows, 4, shuffle=True), loader(rows, 16))
    crash("the end")
    best = torch.load(kept.best_model_path)
    return {
        "weights": model.net[1].weight.tolist(),
        "best": (best["epoch"], best["state_dict"]["net.1.weight"].tolist()),
        "score": float(kept.best_model_score),
        "files": os.listdir(kept.dirpath) == [Path(kept.best_model_path).name],
    }


@pytest.mark.parametrize(
    ("size", "crashes", "limit"),
    [
        (1, [1, 3], {"max_epochs": 6}),
        (1, [3], {"max_steps": 24}),
        (2, [3, "the end"], {"max_epochs": 6}),
    ],
)
def test_the_weights_the_best_model_and_the_last_epoch_are_the_same(
    client, tmp_path, size, crashes, limit
):
    def run(crash_at):
        options = {"size": size, "retries": 1, "isolation": "process"}
        job = submit_gang(train, tmp_path / str(crash_at), crash_at, limit, **options)
        results = job.result()
        assert len(job.attempts) == (1 if crash_at is None else 2)
        assert [report["loss"] for report in job.reports] == LOSSES[:5]
        (best,) = (tmp_path / str(crash_at) / "0").iterdir() if crash_at != 1 else [None]
        assert best is None or (job.checkpoint / "best.ckpt").read_bytes() == best.read_bytes()
        return results

    expected = run(None)
    assert (expected[0]["best"][0], expected[0]["score"], expected[0]["files"]) == (1, 1.0, True)
    for crash_at in crashes:
        assert run(crash_at) == expected


def test_classes_of_the_other_package_are_refused(client):
    def build(rank):
        import pytorch_lightning as other

        from dask_gang.lightning import Trainer

        with pytest.raises(TypeError, match=r"ModelCheckpoint.*pytorch_lightning"):
            Trainer(callbacks=[other.callbacks.ModelCheckpoint()], logger=False)
        with pytest.raises(TypeError, match=r"Net.*pytorch_lightning"):
            Trainer(logger=False).fit(model=type("Net", (other.LightningModule,), {})())

    with reserve(1, isolation="process") as gang:
        gang.run(build)
