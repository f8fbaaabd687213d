"""From files to cases, TFDS records and batches."""
