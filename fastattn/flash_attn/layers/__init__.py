"""FlashAttention's layers that models import. Only `rotary` is here."""
