"""Training options: typed, and strict about unknown keys. Field names are TOML keys."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sdk.imaging.degradation_profiles import DegradationProfile, Probability
from sdk.utils.schema import StrictModel
from trainers.networks import DiscriminatorSpec, EhnSpec, FusionSpec, GeneratorSpec, IhnSpec
from trainers.networks.texture_branch import TextureBranchSpec

SampleCount = PositiveInt | Literal["all"]


class DegradationOptions(StrictModel):
    """Which inputs are degraded, and how. The others are bicubic downsamples."""

    probability: Probability = 0.0
    profile: DegradationProfile = DegradationProfile.model_validate("mild")
    """The name of a built-in profile, or a table of changes to the current one."""
    synthetic_probability: Probability = 0.0
    synthetic_profile: DegradationProfile = DegradationProfile.model_validate("screen")
    """The same two options for generated images."""
    versions: PositiveInt = 4
    """Degraded versions of each image that are computed in advance. More take longer, and generalize better."""


class DegradationShorthand(StrictModel):
    """The fraction of inputs that get each of four degradations."""

    noise: Probability = 0.0
    blur: Probability = 0.0
    jpeg: Probability = 0.0
    h264: Probability = 0.0

    def expand(self) -> DegradationOptions:
        """Return the equivalent full options."""
        compressed = min(self.jpeg + self.h264, 1)
        probability = 1 - (1 - self.noise) * (1 - self.blur) * (1 - compressed)
        if not probability:
            return DegradationOptions()
        codecs = {"none": max(probability - compressed, 0), "jpeg": self.jpeg, "h264": self.h264}
        profile = {
            "blur": {"probability": min(self.blur / probability, 1), "sigma": (0.3, 0.8)},
            "noise": {"probability": min(self.noise / probability, 1), "sigma": (1, 8), "skew": 1},
            "compression": {"codecs": codecs, "quality": (30, 95), "h264_qp": (22, 38)},
        }
        return DegradationOptions(probability=probability, profile=DegradationProfile.model_validate(profile))


class SyntheticOptions(StrictModel):
    """Generated text, line art and grids."""

    probability: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of patches that come from generated images."""
    images: PositiveInt = 500
    """How many are generated; never more than there are training images."""


class DataOptions(StrictModel):
    zooms: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1)] = (1.0,)
    """Each training image is used at each of these scale factors. Paired data ignores them."""
    validation_pictures: PositiveInt = 16
    """The size of the validation split; at most a tenth of the images, and at least one."""
    prefer_detail: bool = False
    """Sample patches in proportion to their high-frequency energy, not uniformly."""
    shift: bool = False
    """Start clean patches at any ground-truth pixel, for scale² times as many distinct inputs."""
    swap_channels: bool = False
    """Reverse the color channels of a third of the patches, so that BGR input works as well as RGB."""
    synthetic: SyntheticOptions = SyntheticOptions()
    degradation: DegradationOptions = DegradationOptions()
    faults: DegradationShorthand | None = None
    """If set, it replaces `degradation`."""
    uses: PositiveInt = 1
    """Has no effect. Stored presets and checkpoints contain it."""


class OptimizerOptions(StrictModel):
    method: Literal["adam", "soap"] = "adam"
    """SOAP learns more in a minute, but its cost grows with the cube of a layer's width."""
    refresh_every: PositiveInt = 48
    """Steps between updates of SOAP's eigenbases."""
    rate: PositiveFloat
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    """β1. The default is 0.95 for SOAP and 0.9 for Adam; adversarial training needs less."""
    weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    drop_every: NonNegativeInt = 0
    """Steps between drops of the rate by `drop_factor`. At zero, the rate decays linearly to zero."""
    drop_factor: Probability = 0.5


class TargetSharpeningOptions(StrictModel):
    """An unsharp mask on the ground truth's luma, which offsets the blur of regression on degraded input."""

    amount: NonNegativeFloat = 0.0
    sigma: PositiveFloat = 0.5
    """In input pixels."""
    overshoot: Probability = 0.5
    """The fraction that is kept of any excursion past the local minimum or maximum. At zero there are no halos."""


class PhaseOptions(StrictModel):
    steps: PositiveInt
    time_weight: PositiveFloat = 1.0
    """This phase's share of `--minutes`, relative to the other phases of the command."""
    batch: PositiveInt
    """Patches a step, in each process."""
    patch: Annotated[int, Field(ge=16)]
    """The patch size, in input pixels."""
    images: SampleCount = "all"
    """How many of the training images this phase samples from."""
    optimizer: OptimizerOptions
    degradation: DegradationOptions | None = None
    faults: DegradationShorthand | None = None
    """Either replaces the degradation of `data`."""
    target_sharpening: TargetSharpeningOptions = TargetSharpeningOptions()
    sharpness_weight: NonNegativeFloat = 0.0
    """Penalizes strong edges that are less steep than the target's. Not used by fusion, the twin or DHN."""
    rounding_share: Probability = 0.0
    """The fraction of steps with INT8 quantization noise on the features, so that INT8 costs less after export."""
    flicker_weight: NonNegativeFloat = 0.0
    """Penalizes output changes when input pixels change by one code value, as between frames of a still scene."""
    flicker_patches: SampleCount = 4
    validate_every: PositiveInt = 2000
    save_every: PositiveInt = 500


class DeterministicOptions(PhaseOptions):
    network: GeneratorSpec
    colour: Literal["l1", "luma"] = "l1"
    """Equation 1, or each patch's root mean squared error, mostly on luma."""
    gradient_weight: NonNegativeFloat = 1.0
    gradient_samples: SampleCount = "all"
    structure_patches: SampleCount = "all"
    """How many patches of a batch the gradient and orientation losses use."""
    orientation_weight: NonNegativeFloat = 1.0
    orientation_samples: SampleCount = "all"


class TwinOptions(PhaseOptions):
    network: GeneratorSpec
    """The GAN's generator is a copy of it."""
    colour: Literal["l1", "l2"]


class TextureOptions(PhaseOptions):
    """The losses that the refine, stochastic and rectify phases share."""

    colour_weight: NonNegativeFloat = 0.0
    perceptual_half_size: bool = False
    """Run VGG-16 on images of half the size: four times cheaper, and a pattern at the pixel pitch gains nothing."""
    discriminator: DiscriminatorSpec | None = None
    discriminator_optimizer: OptimizerOptions | None = None
    """The default is `optimizer`."""
    adversarial_weight: NonNegativeFloat = 0.0
    excess_weight: NonNegativeFloat = 0.0
    """Penalizes more energy at the pixel pitch than the ground truth has: speckle and weave."""
    grid_weight: NonNegativeFloat = 0.0
    """Penalizes patterns whose period is the scale."""
    contrast_weight: NonNegativeFloat = 0.0
    """Matches the ground truth's energy in fine bands. A small network tends to meet it with a weave."""


class GanOptions(TextureOptions):
    colour_weight: NonNegativeFloat = 1.0
    perceptual: Literal["lpips", "features"] = "lpips"
    perceptual_weight: NonNegativeFloat
    perceptual_patches: SampleCount = "all"


class StochasticOptions(GanOptions):
    branch: TextureBranchSpec = TextureBranchSpec()


class FusionOptions(PhaseOptions):
    network: FusionSpec


class RectifyOptions(TextureOptions):
    guided_weight: NonNegativeFloat = 1.0
    correlation_weight: NonNegativeFloat
    correlation_samples: SampleCount = "all"
    gram_pool3_weight: NonNegativeFloat
    gram_conv4_weight: NonNegativeFloat
    lpips_weight: NonNegativeFloat = 0.0


class IhnOptions(PhaseOptions):
    network: IhnSpec
    error: Literal["mean", "root"] = "mean"
    """Equation 1's mean squared error, or its root for each patch."""
    edge_weight: NonNegativeFloat


class EhnOptions(PhaseOptions):
    network: EhnSpec
    references: PositiveInt
    """Synthetic references for each patch."""


class TrainingOptions(StrictModel):
    scale: Literal[1, 2, 3, 4, 8] = 4
    seed: NonNegativeInt = 0
    mixed_precision: bool = True
    """BF16 where the hardware has it."""
    cuda_graph: bool = True
    """Replay each step as a CUDA graph. Plug-in and third-party networks, the EHN and `torchrun` always run eagerly."""
    workers: NonNegativeInt | None = None
    """Processes that fill the caches; the default is one for each core. They do not change the result."""
    cascade: bool = True
    """Without it, the deterministic stage is the whole model."""
    reference_based: bool = False
    """With it, `--stage all` trains DHN's two stages."""
    data: DataOptions = DataOptions()
    deterministic: DeterministicOptions
    refine: GanOptions | None = None
    """Adversarial fine-tuning of the deterministic network, for a model that is no cascade."""
    twin: TwinOptions | None = None
    """Without it, the deterministic network is the twin, and the GAN is that network with `stochastic.branch`."""
    stochastic: StochasticOptions
    fusion: FusionOptions
    rectify: RectifyOptions
    ihn: IhnOptions
    ehn: EhnOptions

    def resolve_degradation(self, phase: PhaseOptions) -> DegradationOptions:
        """Return the degradation that applies in `phase`."""
        options = phase.faults or phase.degradation or self.data.faults or self.data.degradation
        return options.expand() if isinstance(options, DegradationShorthand) else options


def resolve_sample_count(samples: SampleCount) -> int | None:
    """Return `samples` as the stop of a slice."""
    return None if samples == "all" else samples
