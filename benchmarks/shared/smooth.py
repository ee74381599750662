"""Compares `lbfgs` and `ssbroyden` with SciPy's L-BFGS-B and Optax's L-BFGS, in float64.

It is a section of the speed benchmark: `make bench ARGS=smooth`.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import threadpoolctl

import optx
from benchmarks.shared import problems

TOLERANCE, MOST_STEPS = 1e-8, 5000


def with_scipy(value_and_grad, start, bounds, *args, tolerance=TOLERANCE):
    """It stops as `minimize` does: on the projected gradient, or where it gets no lower."""

    def function(x):
        value, grad = value_and_grad(x, *args)
        return float(value), np.asarray(grad)

    options = {"gtol": tolerance, "ftol": 0, "maxiter": MOST_STEPS}
    box = bounds and scipy.optimize.Bounds(*bounds)
    return scipy.optimize.minimize(
        function, start, jac=True, method="L-BFGS-B", bounds=box, options=options
    )


def standard():
    print("| Problem | Bounds met | Minimum: optx, SciPy | Evaluations: optx, SciPy | |")
    print("|---|---|---|---|---|")
    ratios = {False: [], True: []}
    for name, (loss, start) in problems.STANDARD.items():
        gradient = jax.jit(jax.value_and_grad(loss))
        free = with_scipy(gradient, start, None)
        for bounds in (None, problems.halfway_bounds(start, free.x)):
            theirs, tx = with_scipy(gradient, start, bounds), optx.lbfgs(bounds=bounds)
            ours = optx.minimize(loss, start, tx, max_steps=MOST_STEPS, tolerance=TOLERANCE)
            met = np.sum(np.asarray(ours.params) == np.array(bounds)) if bounds else ""
            gap = (ours.value - theirs.fun) / (1e-10 + 1e-9 * theirs.fun)
            ratios[bool(bounds)].append(ours.evaluations / theirs.nfev)
            print(
                f"| {name} | {met} | {ours.value:.6g}, {theirs.fun:.6g} | {ours.evaluations}, "
                f"{theirs.nfev} | {'HIGHER' if gap > 1 else 'lower' if gap < -1 else ''} |",
                flush=True,
            )
    free, bounded = map(np.median, ratios.values())
    print(f"\nMedian evaluations against SciPy: {free:.2f} without bounds, {bounded:.2f} with.")


def optax_loop(loss):
    tx, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(_, carry):
        params, state = carry
        value, grad = value_and_grad(params, state=state)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return lambda params, steps: jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0]


def optx_loop(loss, tx):
    def run(params, steps):
        result = optx.minimize(loss, params, tx, max_steps=steps, tolerance=0)
        return result.params, result.steps

    return run


def compiled(function, *args):
    """The program, and the seconds that it took to trace and compile."""
    jax.clear_caches()
    began = time.perf_counter()
    return jax.jit(function).lower(*args).compile(), time.perf_counter() - began


def timed(function, *args):
    began = time.perf_counter()
    return jax.block_until_ready(function(*args)), time.perf_counter() - began


def chained_rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def iterations():
    print("\n| Problem | ms a step: optx, Optax | Ratio | First call, s | Ratio | Copies |")
    print("|---|---|---|---|---|---|")
    cases = {
        f"Rosenbrock, {size:,}": (chained_rosenbrock, jnp.resize(jnp.array([-1.2, 1]), size), steps)
        for size, steps in ((100, 300), (10**5, 100), (10**6, 30))
    }
    cases["Poisson"] = problems.poisson()[0], problems.network([2, 16, 16, 1], 0), 100
    for name, (loss, start, steps) in cases.items():
        loops = optx_loop(loss, optx.lbfgs()), optax_loop(loss)
        rounds = [[compiled(loop, start, steps) for loop in loops] for _ in range(3)]
        first, programs = (
            np.median([[t for _, t in x] for x in rounds], 0),
            [p for p, _ in rounds[0]],
        )
        assert programs[0](start, steps)[1] == steps
        times = np.array([[timed(p, start, steps)[1] for p in programs] for _ in range(7)])
        ms, size = 1e3 * np.median(times, 0) / steps, sum(x.nbytes for x in jax.tree.leaves(start))
        held = [p.memory_analysis().temp_size_in_bytes / size for p in programs]
        print(
            f"| {name} | {ms[0]:.3g}, {ms[1]:.3g} | {np.median(times[:, 0] / times[:, 1]):.2f} | "
            f"{first[0]:.2f}, {first[1]:.2f} | {first[0] / first[1]:.2f} | "
            f"{held[0]:.1f}, {held[1]:.1f} |",
            flush=True,
        )


def fits():
    start, bounds, curves = problems.FIT_START, problems.FIT_BOUNDS, problems.curves(1000)
    tx, gradient = optx.lbfgs(bounds=bounds), jax.jit(jax.value_and_grad(problems.misfit))
    fit = jax.vmap(lambda y: optx.minimize(problems.misfit, start, tx, y, tolerance=1e-6))
    program, first = compiled(fit, curves)

    def loop():
        return [with_scipy(gradient, start, bounds, y, tolerance=1e-6).fun for y in curves]

    gradient(start, curves[0])
    rounds = [(timed(program, curves), timed(loop)) for _ in range(5)]
    ours, theirs = np.median([[a[1], b[1]] for a, b in rounds], 0)
    (result, _), (values, _) = rounds[0]
    print(
        f"\n1,000 bounded fits: {ours:.3f} s after {first:.1f} s of compiling, and {theirs:.2f} s "
        f"in SciPy: {theirs / ours:.0f} times as fast. {result.converged.sum()} converged, and "
        f"none is over {np.max(result.value - np.array(values)):.0e} above SciPy's."
    )


def equations():
    print("\n| Equation | Seed | Seconds | Steps | Error: ssbroyden, Optax | Ratio |")
    print("|---|---|---|---|---|---|")
    for equation in (problems.poisson, problems.burgers):
        (loss, error), starts = equation(), [problems.network([2, 16, 16, 1], x) for x in range(3)]
        ours, _ = compiled(optx_loop(loss, optx.ssbroyden()), starts[0], 0)
        theirs, _ = compiled(optax_loop(loss), starts[0], 0)
        for seed, start in enumerate(starts):
            (params, steps), seconds = timed(ours, start, 2000)
            count, spent = 2000, 0
            while spent < seconds:  # Optax gets at least as long
                count = int(1.05 * count * seconds / spent) if spent else count
                peer, spent = timed(theirs, start, count)
            print(
                f"| {equation.__name__} | {seed} | {seconds:.1f}, {spent:.1f} | {steps}, {count} | "
                f"{error(params):.1e}, {error(peer):.1e} | {error(peer) / error(params):.0f} |",
                flush=True,
            )


def main():
    jax.config.update("jax_enable_x64", True)
    with threadpoolctl.threadpool_limits(1):
        for part in (standard, iterations, fits, equations):
            part()
