"""The networks. Each has a spec, which holds its TOML options and builds it; the unions here list them."""

from typing import Annotated

from pydantic import Field

from trainers.networks.compact_generator import CompactGeneratorSpec
from trainers.networks.gated_ehn import GatedEhnSpec
from trainers.networks.gated_fusion import GatedFusionSpec
from trainers.networks.multiscale_discriminator import MultiscaleDiscriminatorSpec
from trainers.networks.patch_discriminator import PatchDiscriminatorSpec
from trainers.networks.plugin import PluginSpec
from trainers.networks.rdn import RdnSpec
from trainers.networks.recurrent import IhnSpec, RecurrentEhnSpec
from trainers.networks.srgan import SrganDiscriminatorSpec, SrganSpec
from trainers.networks.texture_branch import TextureBranchSpec
from trainers.networks.third_party import ThirdPartySpec
from trainers.networks.three_branch_fusion import ThreeBranchFusionSpec

_BY_KIND = Field(discriminator="kind")

GeneratorSpec = Annotated[CompactGeneratorSpec | RdnSpec | SrganSpec | PluginSpec | ThirdPartySpec, _BY_KIND]
FusionSpec = Annotated[GatedFusionSpec | ThreeBranchFusionSpec, _BY_KIND]
DiscriminatorSpec = Annotated[PatchDiscriminatorSpec | MultiscaleDiscriminatorSpec | SrganDiscriminatorSpec, _BY_KIND]
EhnSpec = Annotated[GatedEhnSpec | RecurrentEhnSpec, _BY_KIND]
StageSpec = GeneratorSpec | TextureBranchSpec | FusionSpec | IhnSpec | EhnSpec
