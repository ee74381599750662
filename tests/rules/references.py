"""Problems and answers in float64 NumPy, against which Muon and SOAP are tested."""

import numpy as np

JORDAN = 5 * [(3.4445, -4.7750, 2.0315)]


def through_svd(m, table=JORDAN, eps=1e-8, margin=1.0):
    """The iteration, as the polynomials that it applies to the singular values."""
    u, s, vt = np.linalg.svd(
        np.asarray(m, np.result_type(m.dtype, np.float64)), full_matrices=False
    )
    s = s / (margin * np.linalg.norm(s) + eps)
    for a, b, c in table:
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def least_squares(size, smallest, seed=0):
    """The Hessian for inputs whose sizes fall from 1 to `smallest`, and the true weights."""
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.standard_normal((size, size)))[0]
    x = rng.standard_normal((8 * size, size)) * np.geomspace(1, smallest, size) @ turn
    return x.T @ x / len(x), rng.standard_normal((size, size)) / np.sqrt(size)
