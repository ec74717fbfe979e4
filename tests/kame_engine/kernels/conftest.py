import pytest
import torch


@pytest.fixture
def device():
    """Kernels run on a GPU if there is one, and otherwise in Triton's interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def fast():
    from tests.support.cuda_form import require_triton

    return require_triton()


@pytest.fixture(params=[torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def dtype(request):
    """The interpreter has no bfloat16 arithmetic."""
    torch.manual_seed(0)
    return request.param
