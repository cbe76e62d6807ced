"""Weights on disk. `load` opens any of the formats as a `source.ModelSource`, and `export` writes one."""
