"""BraTS data: editions, finding cases, reading and checking scans, splits and import."""
