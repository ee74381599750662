"""The catalogue's entries for rules and their options, beside those in `released.py`."""

import optx

PUBLIC = {
    "adabelief": lambda x: optx.adabelief(x, weight_decay=0.1, nesterov=True),
    "adadelta": lambda x: optx.adadelta(x, eps=0.01, weight_decay=0.1),
    "adamax": lambda x: optx.adamax(x),
    "ademamix": lambda x: optx.ademamix(x, b3=optx.linear_schedule(0.9, 0.99, 4)),
    "clip_by_block_rms": lambda x: optx.clip_by_block_rms(x),
    "nadam": lambda x: optx.nadam(x),
    "nadamw": lambda x: optx.nadamw(x),
    "prodigy": lambda x: optx.prodigy(x, estim_lr0=0.1, estim_lr_coef=20.0, weight_decay=0.1),
    "scale_by_schedule": lambda x: optx.scale_by_schedule(optx.linear_schedule(x, 0.0, 10)),
    "zero_nans": lambda x: optx.zero_nans(),
}

VARIANTS = {
    "factor-by-leaf": lambda x: optx.scale(optx.by_path({"*b": x}, default=0.5)),
    "muon-options": lambda x: optx.muon(
        x,
        "polar_express",
        ns_steps=2,
        weight_decay=0.1,
        adam_weight_decay=0.1,
        normalize_neurons=True,
        cautious_decay=True,
    ),
}
