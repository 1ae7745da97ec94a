"""Rigid registration of one contrast to another, by mutual information."""

from collections.abc import Sequence

import SimpleITK as sitk

_LEVER_MM = 60.0  # A radian moves the brain's bulk by about this much.


def register(
    fixed: sitk.Image,
    moving: sitk.Image,
    region: sitk.Image,
    start: sitk.Euler3DTransform,
    *,
    shrink_factors: Sequence[int],
    samples: int,
    iterations: int,
) -> sitk.Euler3DTransform:
    """The motion from `fixed` to `moving` that fits best within `region`; `start` if they hardly overlap.

    Each level copies the images coarser by its shrink factor, and draws about `samples` points in the region.
    """
    motion = sitk.Euler3DTransform(start)
    motion.MakeUnique()
    inside = max(1, int((sitk.GetArrayViewFromImage(region) != 0).sum()))
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentagePerLevel(
        [min(1, samples * f**3 / inside) for f in shrink_factors], seed=1
    )
    method.SetMetricFixedMask(region)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetOptimizerAsRegularStepGradientDescent(2, 0.03, iterations, 0.6, 1e-8)
    method.SetOptimizerScales([_LEVER_MM**2] * 3 + [1.0] * 3)
    method.SetShrinkFactorsPerLevel(list(shrink_factors))
    method.SetSmoothingSigmasPerLevel([factor / 2 if factor > 1 else 0 for factor in shrink_factors])
    method.SmoothingSigmasAreSpecifiedInPhysicalUnitsOff()
    method.SetInitialTransform(motion)
    method.SetNumberOfWorkUnits(1)  # so that the result does not depend on the machine
    try:
        method.Execute(fixed, moving)
    except RuntimeError:
        return start
    return motion
