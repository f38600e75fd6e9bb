"""Write what each image installs: `python docker/requirements.py FOLDER`, from the repository's root.

pyproject.toml lists the server's dependencies and then, under a comment, the exporter's. The serving images take
only the first part.
"""

import re
import sys
import tomllib
from pathlib import Path

EXPORTER_HEADING = "# The exporter"


def dependencies(pyproject: str) -> list[str]:
    return list(tomllib.loads(pyproject)["project"]["dependencies"])


def main(output: Path) -> None:
    pyproject, pins = Path("pyproject.toml").read_text(), Path("constraints.txt").read_text()
    server = "\n".join(dependencies(pyproject[: pyproject.index(EXPORTER_HEADING)] + "]"))
    # onnxruntime and onnxruntime-gpu install the same files, so an image may have only one.
    onnxruntime = re.compile(r"^onnxruntime(?![\w-])", re.MULTILINE)
    images = {
        "export": ("\n".join(dependencies(pyproject)), pins),
        "cpu": (server, pins),
        "cuda": (onnxruntime.sub("onnxruntime-gpu[cuda,cudnn]", server), onnxruntime.sub("onnxruntime-gpu", pins)),
    }
    for image, (packages, constraints) in images.items():
        (output / image).mkdir(parents=True)
        (output / image / "packages.txt").write_text(packages + "\n")
        (output / image / "constraints.txt").write_text(constraints)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
