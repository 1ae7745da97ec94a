"""BraTS data: editions, labels, import, splits, post-processing and phantoms."""
