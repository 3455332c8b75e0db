"""Every test of the integration starts with it registered, and with one seed."""

import pytest


@pytest.fixture(autouse=True)
def _registered(request):
    if request.path.name.startswith("test_transformers"):
        import torch
        from torch_support import torch_threads

        import fastattn.transformers

        fastattn.transformers.register()
        torch.manual_seed(0)
        # These models are too small to share out, and idle threads spin.
        with torch_threads(1):
            yield
    else:
        yield
