"""One side of a comparison, in a process of its own so that its peak memory is its own.

It reads an action a line (train, predict, predict_1 or memory) and answers with seconds or gigabytes.
"""

import functools
import importlib
import resource
import sys
import time
from collections.abc import Callable

# Each model's preset, batch size and PyTorch module.
MODELS = {"vcc_net": ("vcc_net", 8, "torch_vcc_net"), "dcamil": ("dcamil_dr", 4, "torch_dcamil")}

Actions = tuple[Callable[[], object], Callable[[int], Callable[[], object]], Callable[[], float]]


def ours(model: str, variant: str, batch: int) -> Actions:
    from vcc_jax.benchmark.workload import Workload
    from vcc_jax.resolution.loading import load_config
    from vcc_jax.runtime.devices import select_devices

    overrides = {"": {}, "bfloat16": {"precision": "bfloat16"}, "remat": {"remat": True}}[variant]
    config = load_config(MODELS[model][0], overrides | {"train.batch_size": batch})
    workload = Workload(config, select_devices(1))
    return (
        lambda: float(workload.train()),
        lambda size: lambda: workload.predict(size),
        workload.peak_memory_gb,
    )


def pytorch(model: str, variant: str, batch: int) -> Actions:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Full float32 on both sides, as under the presets' matmul_precision=highest.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def wrap(module: torch.nn.Module) -> torch.nn.Module:
        if variant == "compiled":
            module = module.to(memory_format=torch.channels_last)
        change = {
            "": lambda call: call,
            "compiled": torch.compile,
            "autocast": torch.autocast(device, torch.bfloat16),
        }[variant]
        for name in ("forward", "predict"):
            if hasattr(module, name):
                setattr(module, name, change(getattr(module, name)))
        return module

    def peak_gb() -> float:
        if device == "cuda":
            return torch.cuda.max_memory_allocated() / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e9 if sys.platform == "darwin" else 1e9 / 1024
        )

    baseline = importlib.import_module(f"benchmarks.{MODELS[model][2]}")
    predict = functools.partial(baseline.make_predict_step, device=device, wrap=wrap)
    domains = {"domains": 1000} if model == "dcamil" else {}  # As many as our side imagines.
    return baseline.make_train_step(batch, device, wrap=wrap, **domains), predict, peak_gb


def main() -> None:
    model, side, batch = sys.argv[1], sys.argv[2], int(sys.argv[3])
    library, _, variant = side.partition("-")
    train, make_predict, peak_gb = {"jax": ours, "torch": pytorch}[library](model, variant, batch)
    make_predict = functools.cache(make_predict)
    for action in map(str.strip, sys.stdin):
        if action == "memory":
            print(peak_gb(), flush=True)
            continue
        run = train if action == "train" else make_predict(1 if action == "predict_1" else batch)
        start = time.perf_counter()
        run()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
