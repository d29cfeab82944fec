"""An engine's threads, and the ones among them that compile further shapes of round."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxspec.engine.runner import Variant
from jaxspec.engine.scheduler import Scheduler
from jaxspec.runtime import devices


class Threads:
    """Starts threads under the settings of JAX that the creating thread has."""

    def __init__(self) -> None:
        self._device: Any = jax.config.values["jax_default_device"]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with jax.default_device(self._device), jax.enable_x64(False):
            yield

    def start(self, function: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self.settings()(function), name="jaxspec", daemon=True)
        thread.start()
        return thread


class BackgroundCompiler:
    """Compiles a scheduler's variants, first those of the smallest batch that holds the present load."""

    def __init__(self, scheduler: Scheduler, threads: Threads) -> None:
        self._scheduler, self._threads = scheduler, threads
        self._lock, self._pending, self._stopped = threading.RLock(), list[Variant](), False
        self._running: list[threading.Thread] = []

    def add(self, variants: list[Variant]) -> None:
        """Compile variants later or, on several hosts, which must keep one order, at once."""
        mesh = self._scheduler.runner.plan.mesh
        if mesh is not None and mesh.is_multi_process:
            for variant in variants:
                self.compile_now(variant)
            return
        with self._lock:
            self._pending += variants
            count = min(len(variants), 1 if devices.on_cpu() else 3)
            self._running += [self._threads.start(self._work) for _ in range(count)]

    def compile_now(self, variant: Variant) -> None:
        with self._threads.settings():
            self._scheduler.runner.compile(variant)

    def wait(self) -> None:
        for thread in self._running:
            thread.join()

    def stop(self) -> None:
        """Begin no further compilation."""
        self._stopped = True

    def _distance(self, variant: Variant) -> tuple[bool, bool, int]:
        too_small = variant.plan.batch < self._scheduler.speculation.wanted_rows
        return variant.rule != "shared", too_small, variant.plan.batch

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._stopped or not self._pending:
                    return
                self._pending.remove(variant := min(self._pending, key=self._distance))
            try:
                self.compile_now(variant)
            except Exception as error:
                # At exit, Python refuses to start a compilation, which needs no warning.
                if threading.main_thread().is_alive():
                    warnings.warn(
                        f"The engine goes on without rounds of {variant.plan.tree} at batch "
                        f"{variant.plan.batch}, which failed to compile: {error!r}",
                        stacklevel=1,
                    )
