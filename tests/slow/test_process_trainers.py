"""Unmodified XGBoost, LightGBM and PyTorch with ``isolation="process"``."""

import logging
import os
import signal
import time

import numpy as np
import pytest
from clusters import addresses, module_client, other_client, python, until
from distributed import get_worker
from leases import is_empty
from processes import is_gone
from trainers import TRAINERS, dataset, model

from dask_gang import RankExitError, reserve

DDP = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(50):
    x = torch.randn(64, 4)
    optimiser.zero_grad()
    ((model(x)[:, 0] - x.sum(1)) ** 2).mean().backward()
    optimiser.step()
torch.save(model.module.weight.detach(), f"weights-{os.environ['RANK']}.pt")
dist.destroy_process_group()
"""


client = module_client(2, processes=True)


@pytest.fixture(autouse=True)
def no_worker_restarts(client):
    workers = addresses(client)
    yield
    until(is_empty)
    assert addresses(client) == workers


def predictions(trainer, isolation, each_round=None):
    with reserve(2, isolation=isolation) as gang:
        x, y = gang.distribute(*dataset())
        return model(trainer, each_round).fit(x, y).predict(x).compute()


@pytest.mark.parametrize("trainer", TRAINERS)
class TestBoosting:
    def test_results_equal_those_of_threads(self, client, trainer, capsys):
        in_children = predictions(trainer, "process", lambda: print("in", os.getpid()))
        lines = {line for line in capsys.readouterr().out.splitlines() if "] in " in line}
        assert sorted(line[:8] for line in lines) == ["[rank 0]", "[rank 1]"]
        workers = set(client.run(os.getpid).values())
        assert workers.isdisjoint(int(line.split()[-1]) for line in lines)
        assert np.array_equal(in_children, predictions(trainer, "thread"))

    def test_the_callers_log_levels_hold(self, client, trainer, capsys, caplog):
        def each_round():
            logging.getLogger("training").debug("in detail")
            logging.getLogger("training").info("a round is done")

        caplog.set_level(logging.INFO, "training")
        predictions(trainer, "process", each_round)
        shown = capsys.readouterr().err
        assert all(f"[rank {index}] a round is done" in shown for index in range(2))
        assert "in detail" not in shown

    def test_a_fit_gives_the_same_model_every_time(self, client, trainer):
        with reserve(2) as gang:
            x, y = gang.distribute(*dataset(chunks=50))
            fits = {model(trainer).fit(x, y).predict(x).compute().tobytes() for _ in range(6)}
        assert len(fits) == 1

    @pytest.mark.parametrize("error", [RankExitError, FloatingPointError])
    def test_a_failing_rank_is_the_cause(self, client, trainer, error):
        victim = addresses(client)[1]

        def fail():
            if get_worker().address == victim:
                if error is RankExitError:
                    signal.raise_signal(signal.SIGSEGV)
                raise error("the cause")

        with pytest.raises(error, match=r"rank 1 .* SIGSEGV|the cause"):
            predictions(trainer, "process", fail)

    @pytest.mark.parametrize("block", ["reserve(2, isolation='process') as gang", "gang.use()"])
    def test_ctrl_c_kills_the_ranks(self, client, trainer, block):
        source = f"""
            import os
            from dask_gang import reserve
            from processes import hold_gil
            from trainers import dataset, model
            if {block!r} == "gang.use()":
                gang = reserve(2, isolation="process", name="kept").acquire()
            try:
                with {block}:
                    hold = lambda: print("pid", os.getpid()) or hold_gil()
                    model({trainer!r}, hold).fit(*gang.distribute(*dataset()))
            except KeyboardInterrupt:
                sys.stdin.read()
        """
        with other_client(client, source) as other:
            lines = (line for line in other.stdout if "] pid" in line)
            pids = [int(next(lines).split()[-1]) for _ in range(2)]
            other.send_signal(signal.SIGINT)
            until(lambda: all(map(is_gone, pids)))

    @pytest.mark.parametrize("isolation", ["thread", "process"])
    def test_stacks(self, client, threads, trainer, isolation, tmp_path):
        def in_the_objective():
            while not (tmp_path / "go").exists():
                time.sleep(0.01)

        def fit():
            with gang.use():
                model(trainer, in_the_objective).fit(*gang.distribute(*dataset()))

        with reserve(2, isolation=isolation) as gang:
            fitting = threads.submit(fit)
            until(lambda: all("in in_the_objective" in stack for stack in gang.stacks()))
            (tmp_path / "go").touch()
            fitting.result()


def test_torch_gives_the_result_of_threads_and_leaves_no_seed_behind(client):
    def train(rank, workers):
        import torch

        found = torch.get_default_dtype(), torch.initial_seed()
        torch.manual_seed(5)
        rows = torch.arange(32.0).reshape(8, 4) * (rank.index + 1)
        with rank.torch_group():
            net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            for batch in torch.utils.data.DataLoader(rows, batch_size=4, num_workers=workers):
                net(batch).sin().sum().backward()
        if workers:
            torch.set_default_dtype(torch.float64)
        return str(found[0]), found[1], net.module.weight.grad.tolist()

    def run(isolation, workers):
        with reserve(2, isolation=isolation) as gang:
            return list(zip(*gang.run(train, workers), strict=True))

    first, second = run("process", 2), run("process", 2)
    assert first[2] == second[2] == run("thread", 0)[2]
    assert second[0] == ("torch.float32",) * 2
    assert len({5, *first[1], *second[1]}) == 5
    with pytest.raises(AssertionError, match='isolation="process"'):
        run("thread", 2)


def test_a_search_over_a_distributed_estimator(client):
    from dask_gang.sklearn import GangSearchCV

    x = np.random.default_rng(0).random((200, 4))
    scores = [
        GangSearchCV(model("xgboost"), {"max_depth": [2]}, cv=2, isolation=isolation)
        .fit(x, x.sum(axis=1))
        .best_score_
        for isolation in ("process", "thread")
    ]
    assert scores[0] == pytest.approx(scores[1])


def test_no_vetted_module_starts_cuda():
    """There is no GPU here, so torch passes for a CUDA build whose start is an error."""
    source = """
        import importlib, os, sys, torch
        from dask_gang._hosting.processes.template import VETTED
        torch.version.cuda, torch.cuda._is_compiled = "12.8", lambda: True
        torch._C._cuda_getCurrentRawStream = None
        torch.cuda._device_count_nvml = lambda: 1
        torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: os._exit(7)
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        for name in VETTED:
            importlib.import_module(name)
        print("clean")
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
        torch.cuda.is_available()
    """
    with python(source) as process:
        assert (process.stdout.read(), process.wait()) == ("clean\n", 7)


def test_an_unmodified_ddp_script(client, tmp_path):
    import torch

    (tmp_path / "train.py").write_text(DDP)
    with reserve(2, isolation="process") as gang:
        gang.launch(["python", "train.py"], cwd=tmp_path)
    first, second = (torch.load(tmp_path / f"weights-{index}.pt") for index in range(2))
    assert torch.equal(first, second)
    assert torch.allclose(first, torch.ones(1, 4), atol=0.01)
