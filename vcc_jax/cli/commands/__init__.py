"""The commands, grouped by subject. Heavy imports wait until a command runs.

Each `add_NAME(vcc)` adds a command with its `run(args)` and, if it can run a model, sets `runs_model(args)`.
"""
