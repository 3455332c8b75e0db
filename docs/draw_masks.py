"""Draws masks.png from the first example in masks.md. Needs the ``plot`` extra."""

import re
from pathlib import Path
from typing import Any

from matplotlib import pyplot

from fastattn import Mask

HERE = Path(__file__).parent


def main() -> None:
    names: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", (HERE / "masks.md").read_text(), re.S)[0], names)
    masks = {name: x for name, x in names.items() if isinstance(x, Mask)}
    figure, panels = pyplot.subplots(2, 3, figsize=(7.5, 5.4), layout="constrained")
    for axes, (name, mask) in zip(panels.flat, masks.items(), strict=True):
        axes.imshow(mask.to_dense().squeeze(), cmap="Blues", vmax=1.3, interpolation="nearest")
        axes.set(title=name, xticks=[], yticks=[])
    figure.supxlabel("keys")
    figure.supylabel("queries")
    figure.savefig(HERE / "masks.png", dpi=90)


if __name__ == "__main__":
    main()
