"""Every kernel of these tests, by name."""

from tests.conformance import faults, kernels, mask_faults, serving_faults, variant_faults

RIGHT = {kind.__name__: kind for kind in (*kernels.RIGHT, serving_faults.Planned)}
WRONG = {
    name: kind
    for module in (faults, mask_faults, serving_faults, variant_faults)
    for name, kind in vars(module).items()
    if getattr(kind, "__module__", None) == module.__name__ and hasattr(kind, "backend") and name not in RIGHT
}
