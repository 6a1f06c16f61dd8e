"""What the built-in code generators take from Sferic beyond `sferic.ir`, for yours to take too."""

from sferic.executors.api import ClaimAgain
from sferic.executors.dequantized import open_dequantized_products
from sferic.executors.launchers import Launcher
from sferic.executors.packed_codes import with_packed_codes
from sferic.executors.products import open_products
from sferic.executors.quantized_products import open_quantized_products
from sferic.executors.results import KernelIndexError, backed, conform, restride
from sferic.executors.torch_executor import torch_executor
from sferic.executors.writes import forwarded, prims_of, shares_version, version_steps
from sferic.ir.aten.operators import named_arguments
from sferic.ir.aten.traits import Trait, traits
from sferic.ir.decompositions.reductions import LONG_REDUCTION
from sferic.ir.decompositions.value import compute_dtype, number_as
from sferic.ir.decompositions.writes import has_distinct_elements
from sferic.ir.generated import define_function
from sferic.ir.layout import dtype_name, stride_order
from sferic.ir.passes.frozen import frozen_tensors
from sferic.ir.passes.views import Views
from sferic.ir.private.layout_private import tensor_places
from sferic.ir.proxies import Storage
from sferic.ir.symbols import composite
from sferic.ir.tree import leaves, map_leaves, signature

__all__ = [
    "LONG_REDUCTION",
    "ClaimAgain",
    "KernelIndexError",
    "Launcher",
    "Storage",
    "Trait",
    "Views",
    "backed",
    "composite",
    "compute_dtype",
    "conform",
    "define_function",
    "dtype_name",
    "forwarded",
    "frozen_tensors",
    "has_distinct_elements",
    "leaves",
    "map_leaves",
    "named_arguments",
    "number_as",
    "open_dequantized_products",
    "open_products",
    "open_quantized_products",
    "prims_of",
    "restride",
    "shares_version",
    "signature",
    "stride_order",
    "tensor_places",
    "torch_executor",
    "traits",
    "version_steps",
    "with_packed_codes",
]
