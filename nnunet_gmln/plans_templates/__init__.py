"""Network presets and ablations as data, and plans files derived from them."""
