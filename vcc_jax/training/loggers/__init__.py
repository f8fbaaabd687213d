"""Where a run's log goes besides metrics.jsonl: TensorBoard, W&B, MLflow, or an object of the user's."""
