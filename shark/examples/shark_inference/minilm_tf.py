"""Embeds sentences with MiniLM, compiled from TensorFlow."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shark.examples.shark_inference import minilm


def load(folder: Path) -> Any:
    from shark.examples.shark_inference.bert_tf import Bert

    return Bert.from_folder(folder)


def main(arguments: Sequence[str] | None = None) -> int:
    return minilm.main(load, "tf", __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
