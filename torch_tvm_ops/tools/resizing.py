"""An example's tensor at another shape, with values that are as valid as its own.

Values are drawn from the example's, so positive ones stay positive. Sorted ones stay sorted. Integers that
could be indices or lengths are fitted to the new sizes, and stay distinct if they were.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .closeness import comparable

INDEX_DTYPES = (torch.int32, torch.int64)


def resized(
    x: Tensor, shape: Sequence[int], changes: Sequence[tuple[int, int]], generator: torch.Generator
) -> Tensor | None:
    """`changes` has the old and the new size of every axis of the call. None if no values would be valid."""
    if not x.numel() or 0 in shape:
        return (torch.rand(tuple(shape), generator=generator) + 0.5).to(x.device, x.dtype)
    is_sorted = x.dim() > 0 and x.shape[-1] > 2 and not x.is_complex()
    is_sorted = is_sorted and bool((comparable(x).diff() >= 0).all())
    # As bytes, since torch cannot index every dtype.
    y = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(*x.shape, -1)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old == new:
            continue
        if is_sorted and axis == x.dim() - 1:  # It keeps both ends, as offsets must.
            picks = torch.linspace(0, old - 1, new, dtype=torch.double).round().long()
        else:
            extra = torch.randint(old, (max(new - old, 0),), generator=generator)
            picks = torch.cat([torch.arange(min(old, new)), extra])
        y = y.index_select(axis, picks.to(x.device))
    y = y.view(-1).view(x.dtype).view(tuple(shape))
    if x.dtype not in INDEX_DTYPES:
        return y
    fitted = _fitted(x.cpu().long(), y.cpu().long(), changes, is_sorted, generator)
    return None if fitted is None else fitted.to(x.device, x.dtype)


def _fitted(
    old: Tensor, new: Tensor, changes: Sequence[tuple[int, int]], is_sorted: bool, generator: torch.Generator
) -> Tensor | None:
    """Any axis that is long enough may be the one that is indexed. A negative value is taken for padding."""
    top = int(old.max())
    ends = [after for before, after in changes if before == top and top > 0]
    if ends:  # The greatest is a size, so they may be lengths or offsets.
        new = torch.where(new > 0, new * min(ends) // top, new)
    holders = [after for before, after in changes if before > top]
    if not holders or top < 0 or (ends and is_sorted and not old[..., 0].any()):
        return new
    if (bound := min(holders)) == 0:
        return None
    if (highest := int(new.max())) >= bound:
        new = torch.where(new > 0, new * bound // (highest + 1), new)
    # A scatter whose indices repeat has no one right result.
    for start in dict.fromkeys((0, max(old.dim() - 1, 0))):
        if _has_duplicates(old.flatten(start)):
            continue
        if not _has_duplicates(rows := new.flatten(start)):
            break
        if rows.shape[-1] > bound:
            return None
        draws = torch.rand(*rows.shape[:-1], bound, generator=generator).topk(rows.shape[-1]).indices
        draws = draws.view(new.shape)
        return torch.where(new < 0, new, draws.sort().values if is_sorted else draws)
    return new


def _has_duplicates(rows: Tensor) -> bool:
    ordered = rows.sort().values
    return bool(((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any())
