"""One module a command, each with register(commands). Heavy imports wait until it runs."""
