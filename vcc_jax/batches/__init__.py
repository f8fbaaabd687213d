"""What models are given and give back: batches, bags and augmentation."""
