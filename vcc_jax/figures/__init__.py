"""Pictures of what a model looks at, and the HTML report."""
