"""Convoy for PyTorch. Importing this registers the ``torch.distributed`` backend "convoy"."""

# First, so that a release which cannot be served is refused before anything trips over it.
from convoy.torch import _versions  # noqa: F401
from convoy.torch._elastic import Elastic
from convoy.torch._launch import group_of, register

__all__ = ["Elastic", "group_of"]

register()
del register
