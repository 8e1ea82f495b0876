"""Finds the backend of an array. A framework is imported only when one of its arrays arrives."""

from xattn._backends.base import Backend
from xattn._backends.lookup import backend_of, check_arrays

__all__ = ["Backend", "backend_of", "check_arrays"]
