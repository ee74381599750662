"""The rules in float64 NumPy. Each returns the parameters after all of `grads`."""

import numpy as np
from numpy import ndarray


def momentum(p: ndarray, grads: ndarray, lr: float, decay: float = 0.0) -> ndarray:
    velocity = 0 * p
    for g in grads:
        velocity = decay * velocity - lr * g
        p = p + velocity
    return p


def adamw(p: ndarray, grads: ndarray, lr: float, weight_decay: float = 0.0) -> ndarray:
    mu = nu = 0 * p
    for t, g in enumerate(grads, 1):
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g**2
        direction = mu / (1 - 0.9**t) / (np.sqrt(nu / (1 - 0.999**t)) + 1e-8)
        p = p - lr * (direction + weight_decay * p)
    return p


def lookahead(
    p: ndarray, grads: ndarray, lr: float, weight_decay: float, period: int, share: float
) -> ndarray:
    slow = p
    for t, g in enumerate(grads, 1):
        p = p - lr * (g + weight_decay * p)
        if t % period == 0:
            p = slow = slow + share * (p - slow)
    return slow


def ema(p: ndarray, grads: ndarray, lr: float, decay: float) -> ndarray:
    average = p
    for g in grads:
        p = p - lr * g
        average = decay * average + (1 - decay) * p
    return average


def clipped(grads: ndarray, limit: float) -> ndarray:
    return np.array([g * min(1.0, limit / float(np.linalg.norm(g))) for g in grads])


def muon(p: ndarray, grads: ndarray, lr: float) -> ndarray:
    mu, (inputs, outputs) = 0 * p, p.shape
    for t, g in enumerate(grads, 1):
        mu = 0.95 * mu + 0.05 * g
        x = 0.95 * mu / (1 - 0.95 ** (t + 1)) + 0.05 * g / (1 - 0.95**t)
        x = x / np.linalg.norm(x)
        for _ in range(5):
            gram = x.T @ x
            x = 3.4445 * x + x @ (-4.775 * gram + 2.0315 * gram @ gram)
        p = p - lr * max(1, outputs / inputs) ** 0.5 * x
    return p


def gradient_of_layers(layers: ndarray, x: ndarray) -> ndarray:
    """Of the sum of the outputs, where each layer is `x = tanh(x*w)`."""
    inputs, grads, back = [x], [], 1 + 0 * x
    for w in layers:
        inputs.append(np.tanh(inputs[-1] * w))
    for w, before, after in reversed([*zip(layers, inputs, inputs[1:])]):
        back = back * (1 - after**2)
        grads.append(back * before)
        back = back * w
    return np.array(grads[::-1])
