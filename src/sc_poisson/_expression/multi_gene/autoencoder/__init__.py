"""The solver for the neural link.

    z = encoder(x),  ln E[λ] = decoder(z)

Start at `fit`. Only `network` and `training` import torch.
"""
