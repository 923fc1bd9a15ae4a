"""Training runs that take seconds."""

SMALL = """
workers = 0
[data]
zooms = [1.0]

[deterministic]
network = { channels = 8, layers = 2 }
steps = 6
batch = 2
patch = 16
save_every = 2
optimizer = { warmup_steps = 0 }

[stochastic]
branch = { channels = 8, layers = 1 }
discriminator = { channels = 8 }
steps = 4
batch = 2
patch = 16
perceptual_patches = 1
save_every = 2
optimizer = { warmup_steps = 0 }

[fusion]
network = { channels = 8, layers = 1 }
steps = 3
batch = 2
patch = 16

[rectify]
steps = 2
batch = 1
patch = 20
perceptual_half_size = false
discriminator = { channels = 8 }

[ihn]
network = { channels = 8, layers = 2 }
steps = 3
batch = 2
patch = 16

[ehn]
network = { channels = 8 }
steps = 3
batch = 2
patch = 16
"""

TWIN = """
[twin]
network = { kind = "plain", channels = 8, layers = 1 }
colour = "l1"
steps = 4
batch = 2
patch = 16
optimizer = { rate = 0.002 }
"""


def write_small_preset(directory, extra_tables=""):
    (path := directory / "small.toml").write_text(SMALL + extra_tables)
    return path


REFINE = """
[refine]
discriminator = { kind = "multiscale", channels = 8 }
steps = 2
batch = 2
patch = 16
optimizer = { rate = 0.001 }
perceptual_weight = 1.0
perceptual_half_size = true
adversarial_weight = 0.1
flicker_weight = 1.0
"""
