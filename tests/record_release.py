"""Records the public API and sample pickles of the installed dask-gang, for later ones to keep.

Run ``python tests/record_release.py`` once for each release, with the extras of the slow tests, and
 commit the new folder.
"""

import pickle
import tempfile
from pathlib import Path

import public_api
import public_api_live as live
import yaml
from clusters import TESTS, start_cluster
from distributed import Client

import dask_gang
from dask_gang import trials

HEADER = """\
# The public API of dask-gang {version}, written by tests/record_release.py. Do not edit it.
# Later versions may add keys, list items and optional parameters, and must keep all the rest.
"""


def api(folder):
    with start_cluster(4) as cluster, Client(cluster) as client:
        objects = live.returned_objects(client, folder, inherited=False)
    with start_cluster(4) as cluster, Client(cluster) as client:
        outputs = live.outputs(client)
    # Only the package calls these methods, although their names look public.
    objects["gang.use()"].pop(".leave", None)
    for facts in objects.values():
        if "concurrent.Future" in facts.get("is a", ()):
            for name in (".start", ".watch", ".set_exception"):
                facts.pop(name, None)
    glue = public_api.glue(inherited=False)
    for facts in glue.values():
        if isinstance(facts, dict) and "is a" in facts:
            del facts["is a"][1:]  # The further bases are the other library's to change.
    return {
        "exports": public_api.exports(inherited=False),
        "glue": glue,
        "commands": public_api.commands(),
        "settings": public_api.settings(),
        "returned objects": objects,
        "outputs": outputs,
    }


def storable_objects(folder):
    with start_cluster(4) as cluster, Client(cluster):
        experiment = live.experiment(folder)
        errors = [live.timeout_error(), *experiment.errors.values()]
    exported = [getattr(dask_gang, name) for name in dask_gang.__all__ if name.endswith("Error")]
    return {
        **{cls.__name__: cls("the cause") for cls in [*exported, *map(type, errors)]},
        "Trial": experiment.trial,
        "TrialStatus": list(trials.TrialStatus),
        "Decision": list(trials.Decision),
        "ASHA": trials.ASHA(2, 4),
        "PBT": trials.PBT(2, {"rate": (0.1, 1.0)}),
        "SuccessiveHalving": trials.SuccessiveHalving(2, 4),
        "trial-classes": {name: getattr(trials, name) for name in trials.__all__},
    }


class Dumper(yaml.SafeDumper):
    """Writes each list on one line, and each key on a line of its own."""

    def represent_list(self, items):
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


Dumper.add_representer(list, Dumper.represent_list)


def main():
    release = TESTS / "samples" / f"release-{dask_gang.__version__}"
    (release / "pickles").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        text = yaml.dump(api(Path(folder)), Dumper=Dumper, sort_keys=False, width=1000)
    (release / "api.yaml").write_text(HEADER.format(version=dask_gang.__version__) + text)
    with tempfile.TemporaryDirectory() as folder:
        for name, thing in storable_objects(Path(folder)).items():
            (release / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(thing, protocol=5))


if __name__ == "__main__":
    main()
