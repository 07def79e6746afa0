"""Gets a process for each worker, as quickly as the platform allows.

A worker's process is a new interpreter (a cold start), a fork of the template, a spare, or under
the `fork` start method a fork of its parent. `in_kernel/warm.py` explains the choice, and
`in_spare/serving.py` explains how a spare is reset between workers.

in_kernel/        starts processes, and keeps the template or the spares ready
in_spare/         a spare's own side: runs workers, and resets the process after each
template          the template's own side, and the importing ahead that spares share with it
dormant_handlers  the exit handlers of the libraries that were imported ahead
handler_notes     what such a handler would act on
removal_guard     keeps such a handler from removing what others use
reuse             how the rest of mpnb rules out a spare's reset, or adds a step to it
slow_starts       tells the user when starts are slow, and why
"""
