import cv2
import numpy as np

from trainers.data.cache import load_or_compute_arrays
from trainers.data.structure_masks import compute_structure_mask, match_curves


def test_match_curves_follows_equations_7_and_8(rng):
    def sample_curve():
        return np.clip(rng.integers(20, size=2) + rng.integers(-1, 2, (10, 2)).cumsum(axis=0), 0, 19)

    curves, reference_curves = [sample_curve() for _ in range(60)], [sample_curve() for _ in range(12)]
    points = np.concatenate(reference_curves)
    expected = [c for c in curves if np.mean([((points - p) ** 2).sum(axis=1).min() < 4 for p in c]) > 0.8]
    assert 0 < len(expected) < len(curves)
    assert list(map(id, match_curves(curves, reference_curves, (20, 20)))) == list(map(id, expected))


def test_structure_mask_keeps_only_curves_of_both_images(rng):
    ground_truth = np.full((160, 240, 3), 60, np.uint8)
    ground_truth[:, :30] = 200
    cv2.ellipse(ground_truth, ((100, 50), (70, 44), 20), (220, 220, 220), -1, cv2.LINE_AA)
    deterministic = ground_truth.copy()
    deterministic[140:, 60:140] = 220
    ground_truth[:, 170:] = deterministic[:, 170:] = rng.integers(30, 90, (160, 70, 1))
    mask = compute_structure_mask(deterministic, ground_truth) > 0

    outline = cv2.ellipse2Poly((100, 50), (35, 22), 20, 0, 360, 5)
    assert mask[10:150, 30].all() and mask[outline[:, 1], outline[:, 0]].mean() > 0.9
    assert not mask[135:145, 60:140].any() and not mask[45:55, 90:110].any() and mask[:, 180:].mean() < 0.02


def test_load_or_compute_arrays_computes_once_for_each_key(tmp_path, sample_image):
    calls = []

    def compute():
        calls.append(1)
        return [sample_image, sample_image[::2, :, 0]]

    for key in ("a", "a", "b"):
        first, second = load_or_compute_arrays(tmp_path, "masks", key, compute).arrays
        assert (first == sample_image).all() and (second == sample_image[::2, :, 0]).all()
    assert len(calls) == 2 and len(list(tmp_path.glob("*.arrays"))) == 1
