"""The commands, grouped by subject. Heavy imports wait until a command runs.

Each `add_NAME(commands)` sets `run(args)` and, if the command can run a model, `runs_model(args)`.
"""
