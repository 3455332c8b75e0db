"""Every test of the integration starts with it registered, and with one seed."""

import pytest


@pytest.fixture(autouse=True)
def _registered(request):
    if request.path.name.startswith("test_transformers"):
        import torch

        import fastattn.transformers

        fastattn.transformers.register()
        torch.manual_seed(0)
