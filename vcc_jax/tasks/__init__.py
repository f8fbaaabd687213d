"""What a model is asked to predict: how labels are encoded, and outputs activated, decided and scored."""
