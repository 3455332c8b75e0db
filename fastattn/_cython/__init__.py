"""The Cython modules. All are linked into the library `fastattn._core`, which loads them."""
