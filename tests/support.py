"""Paths that tests share."""

from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parent.parent
SHARED = REPO.parent / "shared"

needs_corpus = pytest.mark.skipif(
    not (SHARED / "topologies").is_dir(), reason="the corpus of other people's files is not beside this clone"
)
