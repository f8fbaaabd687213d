"""Compiled functions that are kept on disk, so that a later command neither compiles nor traces them.

A program is found by its text. One that has a name (see program_names.py) is also found by that, without tracing.
"""

import contextlib
import dataclasses
import logging
import pickle
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable

from vcc_jax.runtime import compilation_cache
from vcc_jax.runtime.program_names import compiler_facts, digest_of, program_name

log = logging.getLogger(__name__)

_MINIMUM_TIME = "jax_persistent_cache_min_compile_time_secs"
# Such a program calls back into the process that compiled it, as `jax.debug.print` does.
_CALLBACK = re.compile(r"custom_call @\w*(callback|python)")


class _Named(NamedTuple):
    """What is stored under a program's name: all that tracing it would tell."""

    text_digest: str
    out_tree: jax.tree_util.PyTreeDef
    findings: set[str]


@contextlib.contextmanager
def _without_second_copy() -> Iterator[None]:
    """Keeps JAX from writing the same program to its own cache."""
    usual = jax.config.values[_MINIMUM_TIME]
    jax.config.update(_MINIMUM_TIME, float("inf"))
    try:
        yield
    finally:
        jax.config.update(_MINIMUM_TIME, usual)


def remembered(recipe: object, trace: Callable[[], str]) -> str:
    """What `trace` finds out about the program that is made from `recipe`."""
    if (name := program_name(recipe)) is None:
        return trace()
    if (stored := compilation_cache.read(f"fact-{name}")) is None:
        compilation_cache.write(f"fact-{name}", stored := trace().encode())
    return stored.decode()


class Signature(NamedTuple):
    """The layout, shapes and dtypes of nested arrays. It is hashable."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, arrays: object) -> "Signature":
        leaves, structure = jax.tree.flatten(arrays)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def stand_ins(self) -> Any:
        return self.structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves)


@dataclasses.dataclass
class Executable:
    """Calls a pmapped function of arrays, which it compiles or loads once for each shape of its arguments."""

    function: jax.stages.Wrapped
    devices: tuple[jax.Device, ...]
    purpose: str  # For the log, such as "the training step".
    recipe: object  # All that the function is made from.
    findings: set[str] = dataclasses.field(default_factory=set)  # Tracing fills it, and so does loading.
    compiler_options: dict[str, str | bool] | None = None

    def __post_init__(self) -> None:
        self._by_signature: dict[Signature, jax.stages.Compiled] = {}

    def __call__(self, *arguments: object) -> Any:
        return self.ready_for(*arguments)(*arguments)

    def ready_for(self, *arguments: object) -> Callable[..., Any]:
        # Across hosts, pmap cannot be compiled ahead. JAX's own cache serves it.
        return self.function if jax.process_count() > 1 else self.compiled(*arguments)

    def compiled(self, *arguments: object) -> jax.stages.Compiled:
        signature = Signature.of(arguments)
        if signature not in self._by_signature:
            self._by_signature[signature] = self._load_or_compile(arguments, str(signature))
        return self._by_signature[signature]

    def _load_or_compile(self, arguments: tuple[object, ...], signature: str) -> jax.stages.Compiled:
        facts = compiler_facts(self.devices), self.compiler_options
        name = program_name(self.recipe)
        entry = name and f"name-{digest_of(name, facts, signature)}"
        if entry and (stored := compilation_cache.read(entry)):
            named: _Named = pickle.loads(stored)
            if loaded := self._load(named.text_digest, arguments, named.out_tree):
                self.findings.update(named.findings)
                return loaded

        started = time.perf_counter()
        lowered = self.function.lower(*arguments)
        text = lowered.as_text()
        # The text leaves out the arguments that nothing reads, and does not say which those are.
        read = sorted(lowered._lowering.compile_args["kept_var_idx"])
        text_digest = digest_of(text, read, signature, facts)
        if (compiled := self._load(text_digest, arguments, lowered.out_tree)) is None:
            log.info(f"Compiling {self.purpose}. Later runs reuse the result.")
            with _without_second_copy():
                compiled = lowered.compile(self.compiler_options)
            if time.perf_counter() - started < jax.config.values[_MINIMUM_TIME] or _CALLBACK.search(text):
                return compiled
            compilation_cache.write(f"program-{text_digest}", serialize_executable.serialize(compiled)[0])
        if entry:
            compilation_cache.write(entry, pickle.dumps(_Named(text_digest, lowered.out_tree, self.findings)))
        return compiled

    def _load(
        self, text_digest: str, arguments: tuple[object, ...], out_tree: jax.tree_util.PyTreeDef
    ) -> jax.stages.Compiled | None:
        if (stored := compilation_cache.read(f"program-{text_digest}")) is None:
            return None
        in_tree = jax.tree.structure((arguments, {}))
        return serialize_executable.deserialize_and_load(
            stored, in_tree, out_tree, self.devices[0].client, self.devices
        )
