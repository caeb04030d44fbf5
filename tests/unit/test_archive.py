"""What the snapshot of a working_dir has."""

import os

import dask
import pytest

from dask_gang import _archive


def make(folder, *names):
    for name in names:
        name, _, text = name.partition("=")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def unpacked(folder, target):
    (file := target.with_suffix(".tar")).write_bytes(_archive.take(folder).read(0, -1))
    _archive.unpack(file, target)
    return sorted(str(p.relative_to(target)) for p in target.rglob("*") if p.is_file())


def test_it_has_what_git_would_and_no_environment_or_secret(tmp_path):
    make(tmp_path / "repo", ".git/HEAD", ".gitignore=*.log\n/top.txt\n")
    make(
        code := tmp_path / "repo/code",
        *(".gitignore=\ufeffdata/\r\n!keep.log\r\n", "a.log", "keep.log", "top.txt", "data/x"),
        *("sub/.gitignore=/b.py", "sub/b.py", "b.py", "sub/data", ".env", "sub/.env"),
        *("any/pyvenv.cfg", "conda/conda-meta/history", "__pycache__/b.pyc", "é \udcff.py"),
    )
    assert unpacked(code, tmp_path / "out") == [
        *(".gitignore", "b.py", "keep.log", "sub/.gitignore", "sub/data", "top.txt", "é \udcff.py")
    ]


def test_a_folder_that_its_repository_ignores_is_still_taken(tmp_path):
    make(tmp_path, ".git/HEAD", ".gitignore=build/\n", "build/a.py")
    assert unpacked(tmp_path / "build", tmp_path / "out") == ["a.py"]


def test_links_are_followed_and_programs_stay_programs(tmp_path):
    make(tmp_path, "code/run.sh", "shared/lib.py=x")
    (tmp_path / "code/run.sh").chmod(0o755)
    for name, target in [("lib", "../shared"), ("circle", "."), ("broken", "nowhere")]:
        (tmp_path / "code" / name).symlink_to(target)
    os.mkfifo(tmp_path / "code/pipe")
    assert unpacked(tmp_path / "code", tmp_path / "out") == ["lib/lib.py", "run.sh"]
    assert os.access(tmp_path / "out/run.sh", os.X_OK)
    make(tmp_path / "out", "lib/__pycache__/lib.pyc", "run.sh=changed", "new/model.pt")
    assert _archive.remove_unpacked(tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["new", "run.sh"]


def test_the_digest_follows_the_contents_alone(tmp_path):
    make(tmp_path, "a.py=1")
    first = _archive.take(tmp_path)
    os.utime(tmp_path / "a.py", (5, 5))
    assert _archive.take(tmp_path) == first
    make(tmp_path, "a.py=2")
    os.utime(tmp_path / "a.py", (5, 5))
    assert _archive.take(tmp_path) != first


def test_too_large_a_folder_is_refused_with_its_largest_entries(tmp_path):
    make(tmp_path, "a.py", "runs/big.pt")
    os.truncate(tmp_path / "runs/big.pt", 501_000_000)
    with pytest.raises(ValueError, match=r"max-size.*runs/ .*runs/big.pt"):
        _archive.take(tmp_path)
    os.truncate(tmp_path / "runs/big.pt", 3000)
    with dask.config.set({"gang.working-dir.max-size": "2 kB"}), pytest.raises(ValueError):
        _archive.take(tmp_path)


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("*\n!*/\n!*.py", ["a.py", "data/sub/c.py"]),
        ("data/**\n!data/**/\n!keep\n.gitignore", ["a.py", "data/keep", "data/sub/keep"]),
        ("*/\n!/data/\n.gitignore", ["a.py", "data/b.csv", "data/keep"]),
        ("data/**/\n.gitignore", ["a.py", "data/b.csv", "data/keep"]),
        ("!\n[z-a]\n/\n# a.py\ndata  \n.gitignore", ["a.py"]),
    ],
)
def test_exceptions_and_invalid_patterns_mean_what_they_do_to_git(tmp_path, rules, kept):
    files = "a.py", "data/b.csv", "data/keep", "data/sub/c.py", "data/sub/keep"
    make(tmp_path / "code", f".gitignore={rules}", *files)
    assert unpacked(tmp_path / "code", tmp_path / "out") == kept
