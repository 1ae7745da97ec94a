"""nnU-Net's patch sampling and augmentation, on the training device."""
