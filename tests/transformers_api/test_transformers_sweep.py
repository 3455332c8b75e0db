"""The sweep of all architectures can tell right from wrong."""

from unittest import mock

import pytest

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from architectures import compare, tables  # noqa: E402
from transformers.models.vit.modeling_vit import eager_attention_forward  # noqa: E402

from fastattn.transformers import _tables  # noqa: E402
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


@pytest.mark.parametrize(
    ("model_type", "entry"),
    [
        ("mobilebert", ("CANNOT_PACK", "mobilebert")),  # whose embeddings read their neighbours
        ("patchtsmixer", ("OWN_ATTENTION", "PatchTSMixerGatedAttention")),
    ],
)
def test_a_type_that_the_tables_lack_fails(model_type, entry):
    outcome, _, entries = compare.verdict(model_type)
    assert outcome not in compare.FAILURES and entries == [entry]
    with mock.patch.object(_tables, entry[0], []):
        assert compare.verdict(model_type)[0] in compare.FAILURES


def test_the_table_of_keywords_has_the_installed_releases():
    assert ("KEYWORDS", "softmax_scale") in tables.keywords() <= tables.shipped()
