import jax
import optax


def run(tx, params, grads, steps, through="step", state=None, **extra):
    """The parameters and the state after some steps on one gradient."""

    def step(carry, _):
        params, state = carry
        if through == "step":
            return tx.step(grads, params, state, **extra), None
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    start = params, tx.init(params) if state is None else state
    return jax.jit(lambda start: jax.lax.scan(step, start, length=steps)[0])(start)
