import pytest
import torch
from torch.nn import functional as F

from sdk import OptionError
from sdk.models.catalog import list_pretrained_models
from trainers.networks.compact_generator import CompactGenerator
from trainers.networks.conv_stack import ConvStack
from trainers.networks.layers import ThresholdedStem, depth_to_space, space_to_depth
from trainers.preset_loader import PRESETS, load_options
from trainers.retrain import RECIPES
from trainers.storage.weights import WEIGHTS_DIRECTORY, load_weights
from trainers.utils.warm_start import transfer_weights


def test_rdn_has_published_parameter_count():
    with torch.device("meta"):
        network = load_options("paper").deterministic.network.build(4)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 2) == 22.27


@pytest.mark.parametrize("preset", ["compact", "paper"])
@pytest.mark.parametrize("scale", [2, 3, 4])
def test_networks_upscale_by_scale(preset, scale):
    options = load_options(preset)
    with torch.no_grad():
        image = torch.zeros(2, 3, 5, 7)
        texture = options.twin.network if options.twin else options.stochastic.branch
        outputs = [options.deterministic.network.build(scale)(image)]
        outputs.append(texture.build(scale)(image) if options.twin else texture.build(scale)(image, outputs[0]))
        outputs.append(options.fusion.network.build(scale)(image, *outputs))
    assert {output.shape for output in outputs} == {(2, 3, 5 * scale, 7 * scale)}


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_compact_generator_starts_as_bilinear(scale):
    image = torch.rand(1, 3, 5, 7)
    result = load_options("fast").deterministic.network.build(scale)(image)
    torch.testing.assert_close(result, F.interpolate(image, scale_factor=scale, mode="bilinear"))
    assert (depth_to_space(space_to_depth(result, scale), scale) == result).all()


@pytest.fixture
def pretrained_network():
    return load_weights(WEIGHTS_DIRECTORY / "fast_x4" / "deterministic.safetensors").network


def test_compact_generator_keeps_constant_image_constant(pretrained_network):
    flat = torch.tensor([0.2, 0.5, 0.9]).view(1, 3, 1, 1)
    torch.testing.assert_close(pretrained_network(flat.expand(1, 3, 6, 7)), flat.expand(1, 3, 24, 28))


def test_transfer_weights_preserves_function_of_deeper_and_wider_network(pretrained_network):
    deeper, image = CompactGenerator(40, 9, 4), torch.rand(1, 3, 9, 11)
    transfer_weights(deeper, pretrained_network.state_dict(), 4, 4)
    torch.testing.assert_close(deeper(image), pretrained_network(image), atol=1 / 255, rtol=0)


def test_transfer_weights_downsamples_output_at_half_scale(pretrained_network):
    smaller, image = CompactGenerator(32, 5, 2), torch.rand(1, 3, 9, 11)
    transfer_weights(smaller, pretrained_network.state_dict(), 2, 4)
    torch.testing.assert_close(smaller(image), F.avg_pool2d(pretrained_network(image), 2), atol=1e-5, rtol=0)


def test_load_options_changes_only_named_keys(tmp_path):
    (path := tmp_path / "mine.toml").write_text('extends = "paper"\r\n[fusion]\r\nsteps = 7\r\n', encoding="utf-8-sig")
    custom, paper = load_options(path), load_options("paper")
    assert (custom.fusion.steps, custom.fusion.batch, custom.twin) == (7, paper.fusion.batch, paper.twin)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[fusion]\nstepz = 3", "fusion.stepz: unknown key"),
        ("[fusion.network]\nwidth = 3", "width: unknown key"),
        ("[ihn]\nbatch = 0", "ihn.batch"),
        ("scale = 5", "scale"),
        ("extends = 'large'", "compact"),
        ("= 3", "TOML"),
    ],
)
def test_load_options_names_invalid_key(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(OptionError, match=message):
        load_options(path)


def test_thresholded_stem_matches_definition():
    torch.manual_seed(0)
    head, patch = ThresholdedStem(3, 5), torch.rand(3, 3, 3)
    torch.nn.init.normal_(head.thresholds)
    for output, actual in enumerate(head(patch[None]).flatten()):
        expected = 0
        for color, plane in enumerate(patch):
            at_black, at_white = 0.1 * head.thresholds[output, :, color].abs()
            expected += 2 * (head.weight[output, color] * (plane - plane.mean())).sum()
            expected -= at_black * (1 - plane[1, 1]) + at_white * plane[1, 1]
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", list_pretrained_models())
def test_recipes_describe_shipped_networks(name):
    options = load_options(RECIPES[name].preset)
    for path in (WEIGHTS_DIRECTORY / name).iterdir():
        stage = getattr(options, path.stem)
        expected = stage.branch if path.stem == "stochastic" else stage.network
        assert load_weights(path).header.network.model_dump(exclude={"guided"}) == expected.model_dump(
            exclude={"guided"}
        )


@pytest.mark.parametrize("name", PRESETS)
def test_presets_are_valid_and_state_their_purpose(name):
    assert load_options(name).scale == 4 and PRESETS[name].read_text().startswith("# ")


@pytest.mark.cuda
def test_conv_stack_fused_path_matches_layers():
    stack, features = ConvStack(16, 3).cuda(), torch.rand(2, 16, 12, 12, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        actual = stack(features)
    expected = stack(features)
    gradients = [torch.autograd.grad(x.float().square().sum(), stack.parameters()) for x in (actual, expected)]
    for first, second in zip((actual, *gradients[0]), (expected, *gradients[1]), strict=True):
        assert (first - second).norm() < 0.03 * second.norm()
