"""One module a command. Heavy imports wait until it runs.

Each has `register(commands)`, which sets `run(args)` and, if the command can run a model, `runs_model(args)`.
"""
