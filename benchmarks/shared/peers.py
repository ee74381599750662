"""Sets up the same optimizer in optx, Optax and torch, for `benchmarks.speed` to time.

torch uses its fused SGD or AdamW, with the clip folded into it, and `foreach` for the rest.
"""

import functools

import jax
import numpy as np
import torch

import optx
from benchmarks.shared.recipes import EMA_DECAY, SYNC_PERIOD, Jax, schedule


class Torch:
    scratch = first_call = None

    def __init__(self, params, clip=False, averages=False, guarded=False, momentum=None):
        self.device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self.params = self._tensors(params)
        if momentum is None:
            self.optimizer = torch.optim.AdamW(self.params, weight_decay=0.1, fused=True)
        else:
            self.optimizer = torch.optim.SGD(self.params, momentum=momentum, fused=True)
        self.clip, self.averages, self.guarded, self.count = clip, averages, guarded, 0
        self.rates = np.asarray(schedule(optx)(np.arange(10_000))).tolist()
        self.slow = self._tensors(params) if averages else None
        self.average = self._tensors(params) if averages else self.params

    @staticmethod
    def is_available():
        backend = jax.default_backend()
        return backend == "cpu" or (backend == "gpu" and torch.cuda.is_available())

    def _tensors(self, arrays):
        return [torch.tensor(np.asarray(x), device=self.device) for x in arrays]

    def load(self, grads):
        self.grads = self._tensors(grads)
        for param, grad in zip(self.params, self.grads):
            param.grad = grad

    def compile(self):
        pass

    def step(self):
        if self.clip:
            norm = torch.nn.utils.get_total_norm(self.grads, foreach=True)
            if self.guarded and not norm.isfinite():
                return self
            self.optimizer.grad_scale = norm.clamp(min=1.0)
        self.optimizer.param_groups[0]["lr"] = self.rates[self.count]
        self.optimizer.step()
        self.count += 1
        if self.averages:
            if self.count % SYNC_PERIOD == 0:
                torch._foreach_lerp_(self.slow, self.params, 0.5)
                torch._foreach_copy_(self.params, self.slow)
            torch._foreach_lerp_(self.average, self.params, 1 - EMA_DECAY)
        return self

    def block_until_ready(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def weights(self):
        return [[x.cpu().numpy() for x in tree] for tree in (self.params, self.average)]


def entrants(ours, theirs, fused=None):
    """Constructors by name, from an optx transformation and its peers."""
    field = {
        "optx step": functools.partial(Jax, ours, through="step"),
        "optx update": functools.partial(Jax, ours),
        "Optax": theirs if callable(theirs) else functools.partial(Jax, theirs),
    }
    if fused is not None:
        field["torch"] = functools.partial(Torch, **fused)
    return field
