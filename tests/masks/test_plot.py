"""What `attention_map` draws, and what it refuses."""

import io
import itertools

import numpy as np
import pytest
from children import python
from matplotlib import font_manager, ft2font, pyplot, rc_context, use
from structures import KINDS

from fastattn import Mask, plot
from fastattn.plot import attention_map

use("agg")

WEIGHTS = np.arange(5 * 2 * 3).reshape(5, 2, 3) / 40 + 0.1
pytestmark = pytest.mark.filterwarnings("error")  # A missing glyph or a failed layout warns.


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def texts(labels):
    return [label.get_text() for label in labels]


def pixels(figure):
    figure.canvas.draw()
    return np.array(figure.canvas.buffer_rgba())


def test_queries_run_down_and_keys_across():
    figure = attention_map(WEIGHTS[0], ["a", "b"], iter([1, 2, 3]), title="one", cmap="gray")
    axes, bar = figure.axes
    assert texts(axes.get_yticklabels()) == ["a", "b"]
    assert texts(axes.get_xticklabels()) == ["1", "2", "3"]
    assert (texts(figure.texts), axes.get_title(), bar.get_ylabel()) == (["one"], "", "weight")
    drawn = pixels(figure)
    for (i, j), weight in np.ndenumerate(WEIGHTS[0]):
        x, y = axes.transData.transform((j, i)).astype(int)
        assert drawn[-y, x, 0] == pytest.approx(255 * weight / WEIGHTS[0].max(), abs=1.5)
    assert axes.yaxis_inverted()


@pytest.mark.parametrize(("columns", "grid"), [(None, (2, 3)), (2, (3, 2)), (9, (1, 5))])
def test_a_grid_shares_one_scale_and_labels_its_edges(columns, grid):
    *panels, _ = attention_map(WEIGHTS, ["a", "b"], ["x", "y", "z"], columns=columns).axes
    assert [axes.get_title() for axes in panels] == [f"head {h}" for h in range(5)]
    for h, axes in enumerate(panels):
        assert axes.get_subplotspec().get_geometry()[:2] == grid
        np.testing.assert_array_equal(axes.images[0].get_array(), WEIGHTS[h])
        assert axes.images[0].get_clim() == (0, WEIGHTS.max())
        assert bool(axes.get_yticklabels()) == (h % grid[1] == 0)
        assert bool(axes.get_xticklabels()) == (h // grid[1] == grid[0] - 1)


def test_labels_are_not_markup():
    typed = ["$x_1$", r"$\nonsense{$", "_a^b%"]
    with rc_context({"text.usetex": False, "svg.fonttype": "none"}):
        figure = attention_map(WEIGHTS[:1], typed[:2], typed, title="$t$", head_titles=["$h$"])
        figure.savefig(svg := io.StringIO(), format="svg")
    for text in *typed, "$t$", "$h$":
        assert f">{text}</text>" in svg.getvalue()


def test_control_characters_are_escaped():
    axes = attention_map(WEIGHTS[0], keys=["\n", "a\tb", "\udc80"]).axes[0]
    assert texts(axes.get_xticklabels()) == [r"\n", r"a\tb", r"\udc80"]


def installed_font_has(character):
    for path in font_manager.findSystemFonts():
        try:
            if ft2font.FT2Font(path).get_char_index(ord(character)):
                return True
        except (OSError, RuntimeError):
            continue
    return False


@pytest.mark.parametrize("letters", ["жф", "λψ", "猫犬", "한글"])
def test_other_scripts_get_real_glyphs(letters):
    if ord(letters[0]) > 0x3000 and not installed_font_has(letters[0]):
        pytest.skip("no installed font has this script")
    first, second = (pixels(attention_map([[1]], [letter])) for letter in letters)
    assert not np.array_equal(first, second)  # Two placeholder boxes would look the same.


@pytest.mark.parametrize("length", [20, 700])
def test_labels_sit_on_their_rows_without_overlap_or_clipping(length):
    labels = [f"token {i}" for i in range(length)]
    figure = attention_map(np.ones((length, 3)), labels, ["a long label " * 4, "b", "c"])
    figure.draw_without_rendering()
    axes = figure.axes[0]
    assert texts(axes.get_yticklabels()) == [labels[i] for i in axes.get_yticks()]
    assert len(axes.get_yticks()) >= min(length, 100)
    boxes = [text.get_window_extent() for text in axes.get_yticklabels() + axes.get_xticklabels()]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.parametrize(
    ("image", "shown"),
    [
        (np.full((8, 12, 3), 51, np.uint8), 0.2),
        (np.full((8, 12), 0.2), 0.2),
        (np.full((8, 12, 4), 0.2), 0.2),
        (np.linspace(-2, 2, 12) * np.ones((8, 1)), np.linspace(0, 1, 12)[:, None]),
    ],
    ids=["bytes", "grey", "rgba", "normalised"],
)
def test_weights_cover_the_image(image, shown):
    picture, overlay = attention_map(WEIGHTS[0], image=image).axes[0].images
    np.testing.assert_allclose(picture.get_array() - shown, 0, atol=1e-6)
    np.testing.assert_array_equal(overlay.get_array(), WEIGHTS[0])
    assert list(overlay.get_extent()) == list(picture.get_extent()) == [0, 12, 8, 0]
    assert 0 < overlay.get_alpha() < 1


@pytest.mark.parametrize(
    ("weights", "limits"),
    [
        ([[0, 0]], (0, 1)),
        ([[np.nan, np.inf, 0.25]], (0, 0.25)),
        ([[np.nan]], (0, 1)),
        ([[-1, 2]], (-1, 2)),
        ([[True, False]], (0, 1)),
    ],
)
def test_the_scale_covers_the_finite_weights(weights, limits):
    assert attention_map(weights).axes[0].images[0].get_clim() == limits


def test_tensors_that_need_gradients_are_drawn():
    torch = pytest.importorskip("torch")
    weights = torch.eye(2, dtype=torch.bfloat16, requires_grad=True)
    np.testing.assert_array_equal(attention_map(weights).axes[0].images[0].get_array(), np.eye(2))


def test_elements_of_tensors_and_arrays_label_as_numbers():
    torch = pytest.importorskip("torch")
    ids = torch.tensor([101, 7, 102])
    figure = attention_map(
        WEIGHTS[:1], list(ids[:2]), ids, title=ids[0], head_titles=np.ones(1, "f4") / 10
    )
    axes = figure.axes[0]
    assert texts(axes.get_yticklabels()) == ["101", "7"]
    assert texts(axes.get_xticklabels()) == ["101", "7", "102"]
    assert (figure.get_suptitle(), axes.get_title()) == ("101", "0.1")


@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_shows_the_share_that_a_mask_keeps(kind, monkeypatch):
    monkeypatch.setattr(plot, "_MASK_CELLS", 7)
    mask, dense = kind(np.random.default_rng(3), 2, 2, 21, 70)
    L, S = dense.shape[-2:]
    cells = dense.reshape(-1, min(L, 7), max(L // 7, 1), min(S, 7), max(S // 7, 1))
    drawn = [axes.images[0].get_array() for axes in attention_map(mask).axes[:-1]]
    np.testing.assert_allclose(drawn, cells.mean(axis=(2, 4)))


def test_a_mask_too_large_for_any_array_is_drawn():
    image = attention_map(Mask.documents(np.arange(2**20) >> 18)).axes[0].images[0]
    np.testing.assert_array_equal(image.get_array(), np.kron(np.eye(4), np.ones((128, 128))))
    assert list(image.get_extent()) == [-0.5, 2**20 - 0.5, 2**20 - 0.5, -0.5]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": WEIGHTS[None]}, ValueError, "pick one batch entry"),
        ({"weights": [1, 2]}, ValueError, "weights has shape"),
        ({"weights": WEIGHTS[:, :0]}, ValueError, "non-empty"),
        ({"weights": [["a"]]}, TypeError, "weights must hold real numbers"),
        ({"queries": ["a"]}, ValueError, "queries has 1 labels, but weights needs 2"),
        ({"keys": "abc"}, TypeError, "keys must be a sequence"),
        ({"keys": np.array(3)}, TypeError, "keys must be a sequence"),
        ({"head_titles": []}, ValueError, "head_titles has 0"),
        ({"image": np.ones((3, 8, 8))}, ValueError, "image has shape"),
        ({"image": np.ones((8, 8)), "keys": [1, 2, 3]}, ValueError, "None with an image"),
        ({"weights": Mask.documents([])}, ValueError, "must not be empty"),
        ({"weights": Mask.documents([1]), "image": np.ones((8, 8))}, ValueError, "with a Mask"),
        ({"columns": 0}, ValueError, "columns must be at least 1"),
        ({"cmap": "no such map"}, ValueError, "cmap must be"),
    ],
)
def test_bad_arguments_open_no_figure(arguments, error, message):
    with pytest.raises(error, match=message):
        attention_map(**{"weights": WEIGHTS} | arguments)
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_error_names_the_extra():
    done = python("-c", "import sys; sys.modules['matplotlib'] = None; import fastattn.plot")
    assert "ImportError" in done.stderr and "plot extra" in done.stderr
