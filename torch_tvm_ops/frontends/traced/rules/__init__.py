"""ATen's spelling of the operators in compiler/operators. site.py says how to write a rule."""

from . import creation, elementwise, indexing, products, reductions, views
from .site import RULES, Site

__all__ = ["RULES", "Site", "creation", "elementwise", "indexing", "products", "reductions", "views"]
