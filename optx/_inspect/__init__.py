"""The public functions that read, edit or describe a state between steps.

They work from what each record declares in `_core/records.py`, and most need no transformation.

    find.py          finds records by name, and edits their scalars, for the others
    access.py        `metrics`, `scale_loss`, and getting or setting the learning rate
    edits.py         `set_step` and `set_params`
    evaluation.py    `eval_params`
    post_hoc.py      `post_hoc_ema`
    abstract.py      `state_shardings`
    summary.py       `summary`
"""
