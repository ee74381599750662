"""Trains a small network on scikit-learn's digits, and compares its three sets of weights.

python examples/digits.py            one device
python examples/digits.py --pmap     every device; JAX_NUM_CPU_DEVICES=4 makes four of a CPU
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import optx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pmap", action="store_true", help="split each batch over all devices")
parser.add_argument("--plot", default="digits.png", help="where to save the plot")
args = parser.parse_args()
STEPS, BATCH = 1500, 64

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    images / 16, labels, stratify=labels, random_state=0
)
rng = np.random.default_rng(0)


def predict(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def loss(params, x, y):
    return -jnp.mean(jax.nn.log_softmax(predict(params, x))[jnp.arange(len(y)), y])


tx = optx.chain(
    optx.clip_by_global_norm(1.0),
    optx.adamw(optx.warmup_cosine_decay_schedule(0.0, 1e-2, 100, STEPS), weight_decay=0.1),
    optx.lookahead(sync_period=7, slow_step_size=0.5),
    optx.ema(0.99, debias=True),
)
tx = optx.fused(tx)  # on a CPU with a C++ compiler, the whole step becomes one loop
params = [
    {"w": jnp.asarray(rng.normal(0, (2 / m) ** 0.5, (m, n))), "b": jnp.zeros(n)}
    for m, n in itertools.pairwise([64, 128, 128, 10])
]


def train_step(params, state, x, y):
    grads = jax.grad(loss)(params, x, y)
    if args.pmap:
        grads = jax.lax.pmean(grads, "devices")
    return tx.step(grads, params, state)  # in the order that they came in, for donation


if args.pmap:
    devices = jax.local_device_count()
    batch_shape = (devices, BATCH // devices)
    params, state = jax.pmap(lambda _: (params, tx.init(params)))(jnp.arange(devices))
    train_step = jax.pmap(train_step, "devices", donate_argnums=(0, 1))
else:
    batch_shape, state = (BATCH,), tx.init(params)
    train_step = jax.jit(train_step, donate_argnums=(0, 1))


def weight_sets(params, state):
    if args.pmap:
        params, state = jax.tree.map(lambda x: np.asarray(x)[0], (params, state))
    slow, averaged = optx.eval_params(state, params, "lookahead"), optx.eval_params(state, params)
    return {"fast": params, "slow": slow, "averaged": averaged}


curves = {"fast": {}, "slow": {}, "averaged": {}}
for step in trange(1, STEPS + 1, desc="training"):
    batch = rng.integers(len(x_train), size=batch_shape)
    params, state = train_step(params, state, x_train[batch], y_train[batch])
    if step % 25 == 0:
        for name, weights in weight_sets(params, state).items():
            curves[name][step] = float(jnp.mean(predict(weights, x_test).argmax(-1) == y_test))

for name, curve in curves.items():
    print(f"{name:>8} weights: {curve[STEPS]:.1%} held-out accuracy")
    plt.plot(list(curve), list(curve.values()), label=name)
plt.gca().set(xlabel="step", ylabel="held-out accuracy", ylim=(0.9, 1.0))
plt.legend(title="weights")
plt.savefig(args.plot)
print(f"saved {args.plot}")
