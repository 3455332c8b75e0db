"""How speed grows with threads and ranks, and what a crowded machine costs."""

MODULES = ("scaling", "crowding", "ring")
