"""The sweep of all architectures can tell right from wrong."""

from unittest import mock

import pytest

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from architectures import compare  # noqa: E402
from transformers.models.vit.modeling_vit import eager_attention_forward  # noqa: E402

from fastattn.transformers._attention import attention  # noqa: E402


def without_mask(module, q, k, v, mask, **keywords):
    return attention(module, q, k, v, None, **keywords)


@pytest.mark.parametrize(
    ("model_type", "function", "outcome"),
    [
        ("llama", attention, compare.AGREES),
        ("llama", without_mask, compare.DIFFERS),
        ("llama", None, compare.BREAKS),
        ("vit", eager_attention_forward, compare.BYPASSED),
        ("bloom", attention, compare.REFUSED),
    ],
)
def test_verdicts(model_type, function, outcome):
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, fastattn=function):
        assert compare.verdict(model_type)[0] == outcome
