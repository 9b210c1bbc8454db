"""Embeds sentences with MiniLM, compiled from PyTorch."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shark.examples.shark_inference import minilm


def load(folder: Path) -> Any:
    import torch  # noqa: F401 - Without it, transformers fails later and less clearly.
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(folder).eval()


def main(arguments: Sequence[str] | None = None) -> int:
    return minilm.main(load, "torch", __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
