"""Short names that tell runs apart, and that say nothing about the machine."""

from collections import Counter
from collections.abc import Sequence

from vcc_jax.runs.run import Run


def run_names(runs: Sequence[Run]) -> list[str]:
    """The config's name; where that is shared, the folder's; where that is too, a number."""
    presets = [str(run.record.config["name"] or run.path.resolve().name) for run in runs]
    names = [
        preset if presets.count(preset) == 1 else f"{preset} ({run.path.resolve().name})"
        for preset, run in zip(presets, runs, strict=True)
    ]
    uses = Counter(names)
    return [f"{name} #{number}" if uses[name] > 1 else name for number, name in enumerate(names, 1)]
