"""Run the notebooks and store their outputs: ``python notebooks/refresh.py [NOTEBOOK ...]``.

The timeline of the XGBoost notebook becomes the picture in the manual.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).parent
PICTURE = HERE.parent / "docs" / "images" / "timeline.svg"


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        # The logs of the workers have nothing for a reader.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for data in (output.get("data", {}) for output in cell.outputs):
            if "image/svg+xml" in data:
                # Viewers of stored notebooks strip SVG out of HTML, but show it as an image.
                data.pop("text/html", None)
                if path.stem == "xgboost_gangs":
                    PICTURE.write_text(data["image/svg+xml"] + "\n", encoding="utf-8")
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(HERE.glob("*.ipynb")):
        refresh(Path(name))
