"""Plain attention in each type, precision and shape, against baselines and the roofline."""

MODULES = ("workloads", "precision", "sweep", "real")
