"""JAX reads this when it starts, and the tests of sharding need several devices."""

import os

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
