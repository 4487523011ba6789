"""Precision plugins: dtypes, autocast, input conversion and loss scaling."""

from .precision import (
    PRECISIONS,
    DoublePrecision,
    HalfPrecision,
    MixedPrecision,
    Precision,
    ScaledPrecision,
    cast_floats,
    default_dtype,
    full_precision_name,
    register_precision,
)

__all__ = [
    "PRECISIONS",
    "DoublePrecision",
    "HalfPrecision",
    "MixedPrecision",
    "Precision",
    "ScaledPrecision",
    "cast_floats",
    "default_dtype",
    "full_precision_name",
    "register_precision",
]
