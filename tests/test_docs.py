"""Run the manual's examples, and check its generated pages.

A page's blocks run in order, in one Python process and one directory: `python` blocks as code,
`sh test` blocks line by line, and `file=NAME` blocks are saved under that name.
"""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ota_jax as oj
from ota_jax.core.docstrings import get_field_docstrings
from ota_jax.data.images import write_image
from ota_jax.data.videos import create_video
from ota_jax.runtime.storage import parse_path
from tools import generate_docs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = {"assigners", "transport", "geometry", "reference", "extending", "learning"}
USER_FILE_PAGES = {"training", "inference"}
EXTERNAL_PAGES = {"pytorch"}
"""tests/pytorch/test_examples.py runs this page, and then tests what it defines."""
WANDB_MOCK = """
import json

class Run:
    def log(self, metrics, step):
        with open("wandb.jsonl", "a") as file:
            print(json.dumps({"step": step} | metrics), file=file)

    def finish(self):
        open("wandb.finished", "w").close()

def init(project, config):
    json.dumps(config)
    return Run()
"""


def read_blocks(page):
    """Return the info string and the content of each fenced block."""
    return re.findall(r"^```(.*?)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def build_script(page):
    statements = []
    for info, content in read_blocks(page):
        if "file=" in info:
            statements.append(f"Path({info.partition('file=')[2]!r}).write_text({content!r})")
        elif info == "sh test":
            statements += [f"run_command({shlex.split(line)})" for line in content.splitlines()]
        elif info == "python":
            statements.append(content)
    return "\n".join(statements)


def run_script(script, directory):
    preamble = (
        "import subprocess\n"
        "from pathlib import Path\n"
        "def run_command(arguments):\n"
        "    subprocess.run(arguments, check=True)\n"
    )
    (directory / "examples.py").write_text(preamble + script)
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        [sys.executable, "examples.py"],
        cwd=directory,
        env=os.environ | {"PATH": search_path},
        check=True,
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.stem in SLOW_PAGES else ())
        for page in PAGES
        if build_script(page) and page.stem not in USER_FILE_PAGES | EXTERNAL_PAGES
    ],
)
def test_examples_run(page, tmp_path):
    write_image(tmp_path / "PHOTOS/first.jpg", np.zeros((48, 64, 3), np.uint8))
    (tmp_path / "wandb.py").write_text(WANDB_MOCK)
    run_script(build_script(page), tmp_path)
    if page.stem == "extending":
        assert '"AP"' in (tmp_path / "wandb.jsonl").read_text()
        assert (tmp_path / "wandb.finished").exists()


@pytest.mark.slow
def test_examples_on_user_files_run(tmp_path):
    dataset = oj.open_dataset("generated", "test")
    (tmp_path / "DATA/images").mkdir(parents=True)
    (tmp_path / "DATA/labels").mkdir()
    (tmp_path / "PHOTOS").mkdir()
    (tmp_path / "DATA/classes.txt").write_text("\n".join(item.name for item in dataset.classes))
    for index in range(10):
        example = dataset[index]
        write_image(tmp_path / f"DATA/images/{index}.jpg", example.image)
        boxes = oj.boxes.to_cxcywh(example.boxes) / oj.boxes.extent(example.image.shape[:2])
        lines = [
            " ".join(map(str, [label, *box]))
            for label, box in zip(example.labels, boxes.tolist(), strict=True)
        ]
        (tmp_path / f"DATA/labels/{index}.txt").write_text("\n".join(lines))
    for name in "photo.jpg", "PHOTOS/first.jpg":
        write_image(tmp_path / name, dataset[10].image)
    with create_video(parse_path(tmp_path / "clip.mp4"), frame_rate=10) as append_frame:
        append_frame(dataset[10].image)

    script = "\n".join(build_script(ROOT / f"docs/{name}.md") for name in ("training", "inference"))
    # Shorten both runs to the same two steps, so that they share one compilation.
    for old, new in {
        "'train', 'yolox-mini',": "'train', 'yolox-mini', '--steps', '2',",
        'assigner="ota").set("steps", 2000)': 'assigner="simota").set("steps", 2)',
    }.items():
        assert old in script
        script = script.replace(old, new)
    run_script(script, tmp_path)
    for name in "eval/result.json", "score/result.json", "predict/detections.json", "model.jax":
        assert (tmp_path / "runs" / name).exists()


def test_every_public_name_has_a_docstring_and_an_example():
    code = [content for page in PAGES for info, content in read_blocks(page) if "python" in info]
    assert set(oj.__all__) - set(re.findall(r"oj\.(\w+)", "\n".join(code))) == set()
    assert [name for name in oj.__all__ if not generate_docs.get_source_docstring(name)] == []


def test_every_setting_has_a_docstring():
    undocumented = [
        f"{cls.__name__}.{field.name}"
        for cls in generate_docs.find_setting_classes()
        for field in dataclasses.fields(cls)
        if field.name not in get_field_docstrings(cls)
    ]
    assert undocumented == []


@pytest.mark.parametrize("file_name", generate_docs.RENDERERS)
def test_generated_page_is_current(file_name):
    expected = generate_docs.RENDERERS[file_name]()
    is_current = (ROOT / "docs" / file_name).read_text() == expected
    assert is_current, "Run `python -m tools.generate_docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{target}#{anchor}"
