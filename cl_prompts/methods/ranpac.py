"""RanPAC (McDonnell et al., NeurIPS 2023): one adapter, then the head `ridge` on fixed features."""

from cl_prompts.methods.ease import AdapterSettings
from cl_prompts.prompts.adapters import AdapterPrompts
from cl_prompts.registry import Method


class FirstTaskAdapter(AdapterPrompts):
    """Only the first task trains an adapter, so the head's sums stay valid."""

    def allows_adaptation(self, class_count: int, step_count: int, adapted_count: int) -> bool:
        return adapted_count == 0


method = Method(prompts=FirstTaskAdapter, settings=AdapterSettings)
