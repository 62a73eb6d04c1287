import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Tracing makes much garbage, and each full collection would scan all of TensorFlow's own objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def plain_kernels():
    """Run an eager op as its kernel. TensorFlow would first build a function around it, for each new type and shape."""
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import context

    context.ensure_initialized()
    switch = getattr(pywrap_tfe, "TFE_ContextSetRunEagerOpAsFunction", lambda handle, on: None)
    switch(context.context()._handle, False)
    yield
    switch(context.context()._handle, context.run_eager_op_as_function_enabled())
