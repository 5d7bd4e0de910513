"""What a step needs: splits, batches, augmentation, devices, processes and checkpoints."""
