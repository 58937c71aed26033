"""Finding the largest batch that fits in few compiles, since each can take minutes."""

from bisect import bisect_right
from collections.abc import Callable

from tpumagic.fit.result import FitResult

# Examples per device: every size up to 32, then round ones at most 1/16 apart.
SIZES = sorted({digits << shift for digits in range(1, 33) for shift in range(23)})
_FREE_GUESSES = 3


def largest_fitting(first: FitResult, compile_batch: Callable[[int], FitResult]) -> FitResult | None:
    """A result that fits, while the next of `SIZES` does not. None if not even one example per device fits."""
    results = [first]
    while True:
        best = max((result for result in results if result.fits), key=_size, default=None)
        failing_size = min((_size(result) for result in results if not result.fits), default=SIZES[-1] + 1)
        low = bisect_right(SIZES, _size(best) if best else 0)
        high = bisect_right(SIZES, failing_size - 1) - 1
        if low > high:
            return best
        # Memory is only roughly linear in the batch. If guesses keep missing, a growing margin forces progress.
        margin = 2 ** max(len(results) - _FREE_GUESSES, 0) - 1
        guess = bisect_right(SIZES, _predicted_size(results)) - 1
        index = min(max(guess, low + margin), high - margin) if high - low >= 2 * margin else (low + high) // 2
        results.append(compile_batch(SIZES[index] * first.devices))


def _size(result: FitResult) -> int:
    return (result.batch or 0) // result.devices


def _predicted_size(results: list[FitResult]) -> float:
    """Where a line through the two measurements nearest to the limit reaches it."""
    last = results[-1]
    exact = [result for result in results if result.compiler_message is None]
    points = [(_size(result), result.bytes_per_device) for result in exact or [last] if result.bytes_per_device]
    points.sort(key=lambda point: abs(point[1] - last.usable_bytes))
    if not points:
        return _size(last) / 4
    (size, needed), (other_size, other_needed) = [*points, (0, last.weight_bytes + last.optimizer_bytes)][:2]
    slope = (needed - other_needed) / (size - other_size)
    return size + (last.usable_bytes - needed) / slope if slope > 0 else size * 4 if last.fits else size / 4
