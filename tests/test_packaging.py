"""An install that is not editable holds only the packages that `pyproject.toml` lists."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_every_package_is_listed():
    tomllib = pytest.importorskip("tomllib")  # new in Python 3.11
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]
    found = {
        ".".join(file.parent.relative_to(ROOT).parts)
        for folder in (ROOT / "amppass", ROOT / "amppass" / "passes")  # the second is a link
        for file in folder.rglob("__init__.py")
    }
    assert set(listed["setuptools"]["packages"]) == found
