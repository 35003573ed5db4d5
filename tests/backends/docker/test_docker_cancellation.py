import pytest
from support_cancel import assert_cancelling_frees_the_workspace
from support_docker import BUSYBOX, backend

pytestmark = pytest.mark.usefixtures("engine")


def test_a_workspace_is_free_as_soon_as_its_sandbox_is_cancelled():
    assert_cancelling_frees_the_workspace("cancelled", backend(image=BUSYBOX), tries=6)
