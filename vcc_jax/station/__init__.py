"""The reading station: a page on which readers label images while their mouse is recorded."""
