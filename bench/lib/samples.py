"""A text, a picture and a sound for models to run on, none of which needs a download."""

from pydoc_data.topics import topics
from typing import Any

import numpy as np

SAMPLE_RATE = 16_000
# The first three formants of five English vowels, roughly, in hertz.
_VOWELS = [
    (730, 1090, 2440),
    (530, 1840, 2480),
    (270, 2290, 3010),
    (570, 840, 2410),
    (300, 870, 2240),
]


def text() -> str:
    """Return two chapters of the Python Language Reference, which ship with Python."""
    return " ".join((topics["execmodel"] + topics["types"]).split())


def photograph(side: int) -> Any:
    """Return matplotlib's portrait of Grace Hopper, as (3, side, side) numbers from 0 to 1."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    with get_sample_data("grace_hopper.jpg") as file:
        pixels = np.asarray(Image.open(file).resize((side, side)), np.float32)
    return pixels.transpose(2, 0, 1) / 255


def babble(seconds: int) -> Any:
    """Return a synthetic voice without words: vowels, hisses and pauses, over faint noise."""
    rng, parts = np.random.default_rng(0), []
    while sum(map(len, parts)) < seconds * SAMPLE_RATE:
        count = int(rng.uniform(0.12, 0.3) * SAMPLE_RATE)
        pitch = np.linspace(*rng.uniform(100, 150, 2), count)
        harmonics = np.arange(1, 40)[:, None]
        formants = np.linspace(*rng.choice(_VOWELS, 2), count).T[:, None]
        loudness = (1 / (1 + ((harmonics * pitch - formants) / 80) ** 2)).sum(0) / harmonics
        voice = (loudness * np.sin(2 * np.pi * harmonics * pitch.cumsum() / SAMPLE_RATE)).sum(0)
        hiss = np.diff(rng.standard_normal(1000)) * np.hanning(999) * rng.choice([0, 0.05])
        pause = np.zeros(rng.choice([0, 0, 0, 500, 5000]))
        parts += [hiss, voice * np.hanning(count) ** 0.5, pause]
    sound = np.concatenate(parts)[: seconds * SAMPLE_RATE]
    return (sound / 2 + rng.normal(0, 1e-3, len(sound))).astype(np.float32)
