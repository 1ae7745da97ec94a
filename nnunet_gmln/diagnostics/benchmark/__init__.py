"""Stock nnU-Net and our networks, timed side by side."""
