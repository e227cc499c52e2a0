"""A model's modules and tensors, by name and shape, from its config alone."""

from dryfit.artifacts.architecture.config import describe
from dryfit.artifacts.architecture.layout import Architecture, Module

__all__ = ["Architecture", "Module", "describe"]
