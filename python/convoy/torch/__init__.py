"""Convoy for PyTorch. Importing this registers the ``torch.distributed`` backend "convoy"."""

from convoy.torch._elastic import Elastic
from convoy.torch._launch import group_of, register

__all__ = ["Elastic", "group_of"]

register()
del register
