"""The scatters, scans, sorts and sparse operators, as PyTorch computes them."""

import torch


def _axis(axis, dim):
    return axis if dim is None else dim


def _flat_if_none(x, axis):
    return (x.reshape(-1), 0) if axis is None else (x, axis)


def _scatter(function):
    def twin(x, indices, updates, *, axis=None, dim=None):
        # PyTorch's gradient needs updates of exactly the shape of the indices.
        used = updates[tuple(map(slice, indices.shape))] if updates.ndim else updates
        return function(x, _axis(axis, dim), indices.long(), used.expand(indices.shape))

    return twin


def _index_add(x, indices, updates, *, axis=None, dim=None):
    return torch.index_add(x, _axis(axis, dim), indices.long(), updates)


def _sorted(x, axis):
    x, axis = _flat_if_none(x, axis)
    return torch.sort(x, dim=axis, stable=True)


def _topk(x, *, k, axis=-1, largest=True, dim=None):
    return tuple(torch.topk(x, k, _axis(axis, dim), largest))


def _csr_to_dense(data, indices, indptr, *, columns):
    # PyTorch's own CSR layout allows neither repeated nor unsorted columns.
    rows = torch.repeat_interleave(indptr.long().diff())
    zeros = data.new_zeros((len(indptr) - 1, columns))
    return zeros.index_put((rows, indices.long()), data, accumulate=True)


def _csr_matmul(data, indices, indptr, dense, *, columns=None):
    return _csr_to_dense(data, indices, indptr, columns=len(dense)) @ dense


def _matmul_csr(dense, data, indices, indptr, *, columns):
    return dense @ _csr_to_dense(data, indices, indptr, columns=columns)


TWINS = {
    "argsort": lambda x, *, axis=-1: _sorted(x, axis).indices,
    "csr_matmul": _csr_matmul,
    "csr_to_dense": _csr_to_dense,
    "cumsum": lambda x, *, axis=None: torch.cumsum(*_flat_if_none(x, axis)),
    "index_add": _index_add,
    "matmul_csr": _matmul_csr,
    "scatter": _scatter(torch.scatter),
    "scatter_add": _scatter(torch.scatter_add),
    "sort": lambda x, *, axis=-1: _sorted(x, axis).values,
    "to_dense": lambda x: x.to_dense(),
    "topk": _topk,
}
